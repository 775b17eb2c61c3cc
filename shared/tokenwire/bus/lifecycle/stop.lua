-- Sets the stop key, and ends the generation if no worker has it.
-- Arguments: address, of a generation or a group.
-- Answer: its state afterwards, or nil if there is none.
-- @include lifecycle/record, lifecycle/transitions
local OVERTAKE_MS = 10000 -- how far a stop may run ahead of its generate

local state
for _, address in ipairs(with_members(args.address)) do
  local g = load(address)
  if g and g.state ~= 'done' then
    call('SET', STOP .. address, 1, 'PXAT', math.max(g.deadline, now) + g.retention)
    if g.state ~= 'running' then settle(g) end
  end
  if state ~= 'running' and (g or address ~= args.address) then state = g and g.state or 'done' end
end
if not state then call('SET', STOP .. args.address, 1, 'PX', OVERTAKE_MS) end
return state
