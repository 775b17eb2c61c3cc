-- Sets the key that has a reply end its thinking. Its worker reads that with the stop key.
-- Arguments: address, of a generation or a group.
-- Answer: its state, or nil if there is none.
-- @include lifecycle/record
local state
for _, address in ipairs(with_members(args.address)) do
  local g = load(address)
  if g and g.state ~= 'done' then
    call('SET', END_THINKING .. address, 1, 'PXAT', math.max(g.deadline, now + 1))
  end
  if g and state ~= 'running' then state = g.state end
end
return state
