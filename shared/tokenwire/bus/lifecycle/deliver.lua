-- Stores a worker's fields for a piece and, given its result or an error, ends it and fills its slot.
-- Arguments: address, fence, lane, record (fields and values, alternating), error (JSON text, or
--   false). ARGV[2] is the result, if there is one.
-- Answer: {tasks, the outcome}.
-- @include lifecycle/record, lifecycle/transitions, placement/placement
local g = load(args.address)
local holds = g and g.fence == args.fence
if holds then
  set(g, unpack(args.record))
  if args.error then
    finish(g, 'error', args.error)
  elseif ARGV[2] then
    set(g, 'result', ARGV[2])
    finish(g, 'computed')
  end
end
place(args.lane)
return { tasks, holds and outcome_of(g) or 'lost' }
