-- Sets the stop key, and ends the generation if no worker has it.
-- Arguments: address, of a generation or a group.
-- Answer: its state afterwards, or nil if there is none.
-- @include lifecycle/record, lifecycle/transitions
local OVERTAKE_MS = 10000 -- how far a stop may run ahead of its generate

local function stop(address)
  local g = load(address)
  if g and g.state ~= 'done' then
    call('SET', STOP .. address, 1, 'PXAT', math.max(g.deadline, now) + g.retention)
    if g.state ~= 'running' then settle(g) end
  end
  return g and g.state
end

local state = stop(args.address)
for member = 0, (tonumber(call('HGET', GROUP .. args.address, 'size')) or 0) - 1 do
  local member_state = stop(args.address .. '-' .. member)
  if state ~= 'running' then state = member_state or 'done' end
end
if not state then call('SET', STOP .. args.address, 1, 'PX', OVERTAKE_MS) end
return state
