-- The pool's metrics. They are counted in the script that does the thing, so each counts once
-- however many gateways there are, and they are written once per call.
local METRICS_MS = 7 * 24 * 3600 * 1000
local counters = {}

local function digits(number) return number and string.format('%d', number) end

-- Redis 7.2.0 to 7.2.4 would write a multiple of 10^8 with an exponent, and then refuse it as an
-- integer. So no number is left to Redis to write.
local function call(...)
  local words, count = { ... }, select('#', ...)
  for i = 2, count do
    local word = words[i]
    if type(word) == 'number' then
      words[i] = string.format(word % 1 == 0 and '%d' or '%.17g', word)
    end
  end
  return redis.call(unpack(words, 1, count))
end

local function tally(model, name, label, amount)
  local field = name .. ' ' .. label .. ' ' .. model
  counters[field] = (counters[field] or 0) + (amount or 1)
end

local function observe(model, name, ms, times)
  local bucket = 1
  while BUCKETS_MS[bucket] and ms > BUCKETS_MS[bucket] do bucket = bucket + 1 end
  tally(model, name, digits(BUCKETS_MS[bucket]) or 'inf', times)
  tally(model, name, 'sum', ms * (times or 1))
end

local function counted(script)
  local result = script()
  for field, amount in pairs(counters) do call('HINCRBY', METRICS, field, amount) end
  if next(counters) then call('PEXPIRE', METRICS, METRICS_MS) end
  return result
end
