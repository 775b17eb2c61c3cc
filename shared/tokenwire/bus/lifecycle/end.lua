-- Ends a generation at once, without waiting for its worker, which is fenced out.
-- Arguments: address, of a generation or a group; error (JSON text), unless its owner asked for
--   the end; erase.
-- Answer: how many generations there were.
-- @include accounts/lists, accounts/spans, lifecycle/conversations, lifecycle/record
-- @include lifecycle/transitions
local addresses = { args.address }
for member = 0, (tonumber(call('HGET', GROUP .. args.address, 'size')) or 0) - 1 do
  table.insert(addresses, args.address .. '-' .. member)
end

local found = 0
for _, address in ipairs(addresses) do
  local g = load(address)
  if g then
    found = found + 1
    if g.state == 'running' then trace_lost_attempt(g, 'ended') end
    if g.state ~= 'done' then
      local asked = not args.error or call('EXISTS', STOP .. address) == 1
      finish(g, asked and 'user_stopped' or 'error', not asked and args.error or nil)
    end
    if args.erase then
      delist(g)
      call('UNLINK', RECORD .. address, LOG .. address)
      weigh(address)
    end
  end
end
if args.erase then
  call('DEL', GROUP .. args.address)
  weigh_group(args.address)
end
return found
