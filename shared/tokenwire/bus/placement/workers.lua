-- Lists the workers that are alive or were a moment ago, and says how much room they have.
-- Arguments: with_loads.
-- Answer: {{info, alive (1 or 0), prompt tokens, cached tokens} for each worker, {lane, slots, jobs
--   that hold or want one} for each lane that is served, 1 if this cell is retired}.
-- @include placement/slots
local found, loads = {}, {}
local entries = call('ZRANGE', WORKERS, 0, -1, 'WITHSCORES')
for i = 1, #entries, 2 do
  local info = call('GET', WORKER .. entries[i])
  if info then
    local prompt, cached = read_fields(MEMBER .. entries[i], 'prompt_tokens', 'cached_tokens')
    local alive = tonumber(entries[i + 1]) > now and 1 or 0
    table.insert(found, { info, alive, tonumber(prompt) or 0, tonumber(cached) or 0 })
  end
end
for _, lane in ipairs(args.with_loads and call('ZRANGE', LANES, now, '+inf', 'BYSCORE') or {}) do
  local slots, jobs = 0, call('ZCARD', QUEUE .. lane)
  for _, id in ipairs(call('ZRANGE', LOAD .. lane, 0, -1)) do
    local worker = member(id)
    if worker and worker.serving then slots, jobs = slots + worker.slots, jobs + worker.taken end
  end
  if slots > 0 then table.insert(loads, { lane, slots, jobs }) end
end
return { found, loads, args.with_loads and call('EXISTS', RETIRED) or 0 }
