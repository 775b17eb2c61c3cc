-- The limits on new work, from `args.limits`: see limits.py. A refusal is {its name, a number}.
-- @include accounts/usage, placement/turns
local MINUTE_MS = 60000

-- Refuses if `count` more jobs may not queue. The number is how many are there already.
function capacity_refusal(address, lane, count)
  for _, scope in ipairs(args.limits.scopes) do
    local open = scope.max_open and call('ZCOUNT', OPEN .. scope.tag, now, '+inf')
    if open and open + count > scope.max_open then return { scope.name .. 'open', open } end
  end
  local waiting, most = call('ZCARD', QUEUE .. lane), args.limits.queue
  if waiting + count > most and not within_queue_share(lane, address, count, most) then
    return { 'queue', waiting }
  end
end

-- Refuses, with the milliseconds until midnight, if what has ended today has spent a budget.
function budget_refusal()
  for _, scope in ipairs(args.limits.scopes) do
    local budget = scope.tokens_per_day
    if budget and (tonumber(call('HGET', SPENT .. today(), scope.tag)) or 0) >= budget then
      return { scope.name .. 'budget', DAY_MS - now % DAY_MS }
    end
  end
end

-- Charges `count` requests to every rate that applies, or to none and refuses with the
-- milliseconds to wait. Each request moves a time ahead by its share of a minute. It may be a
-- minute ahead at most.
function charge_rate(count, only_asks)
  local charges = {}
  for _, scope in ipairs(args.limits.scopes) do
    local key, most = RATE .. scope.name .. scope.tag, scope.requests_per_minute
    if most then
      charges[key] = math.max(now, tonumber(call('GET', key)) or 0) + count * MINUTE_MS / most
      if charges[key] > now + MINUTE_MS + 1 then
        return { scope.name .. 'rate', math.ceil(charges[key] - now - MINUTE_MS) }
      end
    end
  end
  for key, paid_until in pairs(only_asks and {} or charges) do
    call('SET', key, paid_until, 'PXAT', math.ceil(paid_until))
  end
end
