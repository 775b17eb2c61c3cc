-- Accepts generations, all or none.
-- Arguments: generations ({address, request, accepted} each), model, digest, limits ({queue, open,
--   rate}), account, group, fields, unwatched, rank, timeout (ms), retention (ms).
-- Answer: {'created', tasks}, {'exists'}, {'conflict'}, or a refusal (lib/admission.lua).
local known = redis.call('HGET', RECORD .. args.generations[1].address, 'digest')
if known then return { known == args.digest and 'exists' or 'conflict' } end

local count, first = #args.generations, args.generations[1].address
local refused = capacity_refusal(first, args.model, count, args.limits)
  or budget_refusal(first) or charge_rate(first, count, args.limits.rate)
if refused then
  tally(args.model, 'refused', refused[1])
  return refused
end

if args.group then
  redis.call('HSET', GROUP .. args.group, 'size', count, 'open', count)
  redis.call('PEXPIRE', GROUP .. args.group, args.timeout + args.retention)
end

local tasks = {}
for _, new in ipairs(args.generations) do
  local g = {
    address = new.address, seq = -1, deadline = now + args.timeout, unwatched = args.unwatched,
    model = args.model, rank = args.rank, created = now, retention = args.retention, tokens = 0,
  }
  set(g, 'request', new.request, 'digest', args.digest, 'deadline', g.deadline,
    'unwatched', g.unwatched, 'model', g.model, 'rank', g.rank, 'created', now,
    'retention', g.retention, 'seq', 0)
  for field, value in pairs(args.fields) do set(g, field, value) end
  open_account(g, args.account)
  enlist(g)
  renew_watch(g)
  emit(g, new.accepted)
  redis.call('PEXPIREAT', RECORD .. g.address, g.deadline + g.retention)
  redis.call('PEXPIREAT', LOG .. g.address, g.deadline + g.retention)
  local task = enqueue(g)
  if args.group then set(g, 'group', args.group) end
  -- A stop may have come first.
  if settle(g) then table.insert(tasks, task) end
end
return { 'created', tasks }
