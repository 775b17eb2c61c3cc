-- Counts what a job has used, once, when it ends.
-- @include accounts/bytes, accounts/metrics
DAY_MS = 24 * 3600 * 1000
local ROW_BYTES = 300 -- what a row of usage takes, beside its two copies of its name

function today() return math.floor(now / DAY_MS) end

function count_usage(g, usage)
  local key, subject, days = read_fields(RECORD .. g.address, 'key', 'subject', 'usage_days')
  if not days then return end
  local day, row = today(), cjson.encode({ key, subject or cjson.null, g.model })
  local sums = cjson.decode(call('HGET', USAGE .. day, row) or '[0,0,0,0]')
  call('HSET', USAGE .. day, row, string.format('[%d,%d,%d,%d]', sums[1] + (g.part and 0 or 1),
    sums[2] + usage.prompt, sums[3] + usage.cached, sums[4] + usage.completion))
  if call('ZADD', ROWS .. day, 0, row) == 1 then
    add_overhead(g.address, 'usage ' .. day, 2 * #row + ROW_BYTES, (day + 1 + days) * DAY_MS)
  end
  keep(USAGE .. day, (day + 1 + days) * DAY_MS)
  keep(ROWS .. day, (day + 1 + days) * DAY_MS)

  -- Counted with no budget too, so that one set at noon knows of the morning.
  local spent = digits(usage.prompt + usage.completion)
  call('HINCRBY', SPENT .. day, key_tag(g.address), spent)
  if subject then call('HINCRBY', SPENT .. day, owner_of(g.address), spent) end
  keep(SPENT .. day, (day + 1) * DAY_MS)

  for kind, tokens in pairs(usage) do add_total({ 'key_tokens', key, g.model, kind }, tokens) end
end
