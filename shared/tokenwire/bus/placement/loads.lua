-- Says how much room there is for new work.
-- Arguments: none.
-- Answer: {1 if it is to get none, {lane, slots, jobs that hold or want one} for each lane}.
-- @include placement/slots
local loads = {}
for _, lane in ipairs(call('ZRANGE', LANES, now, '+inf', 'BYSCORE')) do
  local slots, jobs = 0, call('ZCARD', QUEUE .. lane)
  for _, id in ipairs(call('ZRANGE', LOAD .. lane, 0, -1)) do
    local worker = member(id)
    if worker and worker.serving then slots, jobs = slots + worker.slots, jobs + worker.taken end
  end
  if slots > 0 then table.insert(loads, { lane, slots, jobs }) end
end
return { call('EXISTS', RETIRED), loads }
