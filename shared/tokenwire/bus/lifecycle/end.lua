-- Ends a generation at once, without waiting for its worker, which is fenced out.
-- Arguments: address, of a generation or a group; error (JSON text), unless its owner asked for
--   the end; erase.
-- Answer: how many generations there were.
-- @include accounts/lists, accounts/spans, lifecycle/conversations, lifecycle/images
-- @include lifecycle/record
-- @include lifecycle/transitions
local found = 0
for _, address in ipairs(with_members(args.address)) do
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
      keep_images(address, 0)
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
