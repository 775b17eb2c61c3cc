-- Accepts generations, all or none.
-- Arguments: generations ({address, request, shared, hints, accepted} each), shared (requests by
--   name), model, digest, limits ({queue, open, rate}), account, group, fields, unwatched, rank,
--   class, timeout (ms), retention (ms), call (a name for this call), not_after (a time).
-- Answer: {'created', tasks}, {'exists'}, {'conflict'}, {'late', the time}, or a refusal
--   (lib/admission.lua).

-- Redis may have been frozen with this call in its socket, and the caller told that it failed.
if now > args.not_after then return { 'late', now } end

local known, call = read_fields(RECORD .. args.generations[1].address, 'digest', 'call')
if known == args.digest and call == args.call then return { 'created', tasks } end
if known == args.digest then
  redis.call('HDEL', RECORD .. args.generations[1].address, 'call') -- it is not to be withdrawn
end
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
  for name, request in pairs(args.shared) do
    redis.call('HSET', GROUP .. args.group, name, request)
  end
  redis.call('PEXPIRE', GROUP .. args.group, args.timeout + args.retention)
end

for _, new in ipairs(args.generations) do
  local g = {
    address = new.address, seq = -1, deadline = now + args.timeout, unwatched = args.unwatched,
    model = args.model, rank = args.rank, created = now, retention = args.retention, tokens = 0,
  }
  set(g, 'request', new.request, 'digest', args.digest, 'deadline', g.deadline,
    'unwatched', g.unwatched, 'model', g.model, 'rank', g.rank, 'created', now,
    'retention', g.retention, 'seq', 0, 'call', args.call, 'class', args.class,
    'weight', args.account.weight, 'hints', new.hints)
  if new.shared then set(g, 'shared', new.shared) end
  for field, value in pairs(args.fields) do set(g, field, value) end
  open_account(g, args.account)
  enlist(g)
  renew_watch(g)
  emit(g, new.accepted)
  redis.call('PEXPIREAT', RECORD .. g.address, g.deadline + g.retention)
  redis.call('PEXPIREAT', LOG .. g.address, g.deadline + g.retention)
  enqueue(g)
  if args.group then set(g, 'group', args.group) end
  settle(g) -- a stop may have come first
end
place(args.model)
return { 'created', tasks }
