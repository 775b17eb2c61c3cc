-- The limits on new work. A refusal is {the limit that is in the way, a number}.
local MINUTE_MS = 60000

-- Refuses if `count` more generations may not queue. The number is how many are there already.
local function capacity_refusal(address, model, count, limits)
  local open = redis.call('ZCOUNT', OPEN .. owner_of(address), now, '+inf')
  if limits.open and open + count > limits.open then return { 'open', open } end
  local waiting = redis.call('ZCARD', QUEUE .. model)
  if waiting + count > limits.queue then return { 'queue', waiting } end
end

-- Charges `count` requests to their owner, or refuses with the milliseconds to wait.
-- Each request moves a time ahead by its share of a minute. It may be a minute ahead at most.
local function charge_rate(address, count, per_minute)
  if not per_minute then return nil end
  local key = RATE .. owner_of(address)
  local paid_until = math.max(now, tonumber(redis.call('GET', key)) or 0)
  paid_until = paid_until + count * MINUTE_MS / per_minute
  if paid_until > now + MINUTE_MS + 1 then
    return { 'rate', math.ceil(paid_until - now - MINUTE_MS) }
  end
  redis.call('SET', key, paid_until, 'PXAT', math.ceil(paid_until))
end
