-- Sets the stop key, and ends the generation if no worker has it. Returns its state, or nil.
local OVERTAKE_MS = 10000 -- how far a stop may run ahead of its generate

local g = load(args.address)
if not g then
  redis.call('SET', STOP .. args.address, 1, 'PX', OVERTAKE_MS)
  return nil
end
if g.state ~= 'done' then
  redis.call('SET', STOP .. g.address, 1, 'PXAT', math.max(g.deadline, now) + g.retention)
  if g.state ~= 'running' then settle(g) end
end
return g.state
