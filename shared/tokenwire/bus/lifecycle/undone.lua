-- Finds the stops and deletes that Redis has lost.
-- Arguments: stops ({address, when its generation was created, whether it was deleted} each). An
--   address may be a group's.
-- Answer: the positions in `stops` of those that have to be repeated.
-- @include lifecycle/record
local function is_undone(address, stop)
  local state, created = read_fields(RECORD .. address, 'state', 'created')
  -- An id may have been used again since.
  if created ~= stop[2] then return false end
  return stop[3] or (state ~= 'done' and call('EXISTS', STOP .. address) == 0)
end

local positions = {}
for position, stop in ipairs(args.stops) do
  local found = false
  for _, address in ipairs(with_members(stop[1])) do found = found or is_undone(address, stop) end
  if found then table.insert(positions, position) end
end
return positions
