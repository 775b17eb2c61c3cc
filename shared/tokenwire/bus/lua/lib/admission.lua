-- The limits on new work. A refusal is {the limit that is in the way, a number}.
local MINUTE_MS = 60000

-- The limits of `args.account`: its key's, with all end users together, then its end user's.
local function account_scopes(address)
  local account, scopes = args.account or {}, {}
  if account.key_limits then
    table.insert(scopes, { name = 'key_', tag = key_tag(address), limits = account.key_limits })
  end
  if account.user_limits then
    table.insert(scopes, { name = 'user_', tag = owner_of(address), limits = account.user_limits })
  end
  return scopes
end

local function open_refusal(name, tag, count, most)
  local open = most and call('ZCOUNT', OPEN .. tag, now, '+inf')
  if most and open + count > most then return { name, open } end
end

-- Refuses if `count` more generations may not queue. The number is how many are there already.
local function capacity_refusal(address, model, count, limits)
  local refused = open_refusal('open', owner_of(address), count, limits.open)
  for _, scope in ipairs(account_scopes(address)) do
    refused = refused or open_refusal(scope.name .. 'open', scope.tag, count, scope.limits.max_open)
  end
  if refused then return refused end
  local waiting = call('ZCARD', QUEUE .. model)
  if waiting + count > limits.queue and not within_queue_share(model, address, count, limits.queue)
  then
    return { 'queue', waiting }
  end
end

-- Refuses, with the milliseconds until midnight, if what has ended today has spent a budget.
local function budget_refusal(address)
  for _, scope in ipairs(account_scopes(address)) do
    local budget = scope.limits.tokens_per_day
    if budget and (tonumber(call('HGET', SPENT .. today(), scope.tag)) or 0) >= budget then
      return { scope.name .. 'budget', DAY_MS - now % DAY_MS }
    end
  end
end

-- Charges `count` requests to every rate that applies, or to none and refuses with the
-- milliseconds to wait. Each request moves a time ahead by its share of a minute. It may be a
-- minute ahead at most.
local function charge_rate(address, count, per_minute, only_asks)
  local rates, charges = { { 'rate', RATE .. owner_of(address), per_minute } }, {}
  for _, scope in ipairs(account_scopes(address)) do
    table.insert(rates,
      { scope.name .. 'rate', RATE .. scope.name .. scope.tag, scope.limits.requests_per_minute })
  end
  for _, rate in ipairs(rates) do
    local name, key, most = unpack(rate, 1, 3)
    if most then
      local paid_until = math.max(now, tonumber(call('GET', key)) or 0)
      charges[key] = paid_until + count * MINUTE_MS / most
      if charges[key] > now + MINUTE_MS + 1 then
        return { name, math.ceil(charges[key] - now - MINUTE_MS) }
      end
    end
  end
  for key, paid_until in pairs(only_asks and {} or charges) do
    call('SET', key, paid_until, 'PXAT', math.ceil(paid_until))
  end
end
