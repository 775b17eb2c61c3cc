-- Finds the stops and deletes that Redis has lost.
-- Arguments: stops ({address, when its generation was created, whether it was deleted} each). An
--   address may be a group's.
-- Answer: the positions in `stops` of those that have to be repeated.
local function is_undone(address, stop)
  local state, created = read_fields(RECORD .. address, 'state', 'created')
  -- An id may have been used again since.
  if created ~= stop[2] then return false end
  return stop[3] or (state ~= 'done' and call('EXISTS', STOP .. address) == 0)
end

local positions = {}
for position, stop in ipairs(args.stops) do
  local found = is_undone(stop[1], stop)
  for member = 0, (tonumber(call('HGET', GROUP .. stop[1], 'size')) or 0) - 1 do
    found = found or is_undone(stop[1] .. '-' .. member, stop)
  end
  if found then table.insert(positions, position) end
end
return positions
