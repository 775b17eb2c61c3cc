-- Finds the stops and deletes that Redis has lost.
-- Arguments: orders ({address, when its generation was created, whether it was deleted} each). An
--   address may be a group's.
-- Answer: the positions in `orders` of those that have to be repeated.
local function is_undone(address, order)
  local state, created = read_fields(RECORD .. address, 'state', 'created')
  -- An id may have been used again since.
  if created ~= order[2] then return false end
  return order[3] or (state ~= 'done' and call('EXISTS', STOP .. address) == 0)
end

local positions = {}
for position, order in ipairs(args.orders) do
  local found = is_undone(order[1], order)
  for member = 0, (tonumber(call('HGET', GROUP .. order[1], 'size')) or 0) - 1 do
    found = found or is_undone(order[1] .. '-' .. member, order)
  end
  if found then table.insert(positions, position) end
end
return positions
