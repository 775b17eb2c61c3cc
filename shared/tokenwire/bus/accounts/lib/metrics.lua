-- The pool's metrics. They are counted in the script that does the thing, so each counts once
-- however many gateways there are, and they are written once per call.
local METRICS_MS = 7 * 24 * 3600 * 1000
local counters = {}

local function write_counters()
  for field, amount in pairs(counters) do call('HINCRBY', METRICS, field, amount) end
  call('PEXPIRE', METRICS, METRICS_MS)
end

function tally(model, name, label, amount)
  at_exit = write_counters
  local field = name .. ' ' .. label .. ' ' .. model
  counters[field] = (counters[field] or 0) + (amount or 1)
end

function observe(model, name, ms, times)
  local bucket = 1
  while BUCKETS_MS[bucket] and ms > BUCKETS_MS[bucket] do bucket = bucket + 1 end
  tally(model, name, digits(BUCKETS_MS[bucket]) or 'inf', times)
  tally(model, name, 'sum', ms * (times or 1))
end

-- `series` is a metric's name, a key's name and any further labels.
function add_total(series, amount)
  call('HINCRBY', TOTALS, cjson.encode(series), amount)
  call('PEXPIRE', TOTALS, METRICS_MS)
end
