-- Accepts generations, all or none.
-- Arguments: address (the first), count, bytes (that they take), cuts (of their conversation), model,
--   images ({digest, bytes} each), job, lane, digest, limits (limits.py), account (fields for the record),
--   group, unwatched, rank, class, timeout (ms),
--   retention (ms), call (a name for this call), admitted (for a later piece of a call).
-- ARGV[2] is the time after which it is too late. ARGV[3] is `Stored.body` of requests.py, and the
--   texts that it names follow. Without them, this only asks whether the call would be refused.
-- Answer: {'created', tasks}, {'admitted', the images to send first}, {'exists'}, {'conflict'}, {'late', the time}, or a
--   refusal (accounts/lib/limits.lua).
-- @include accounts/bytes, accounts/limits, accounts/lists, accounts/metrics
-- @include lifecycle/conversations
-- @include lifecycle/images, lifecycle/record, lifecycle/transitions, log/entries
-- @include placement/placement

-- Redis may have been frozen with this call in its socket, and the caller told that it failed.
if now > tonumber(ARGV[2]) then return { 'late', now } end

local first, count = args.address, args.count
local known, made_by = read_fields(RECORD .. first, 'digest', 'call')
if known == args.digest and made_by == args.call then return { 'created', tasks } end
if known == args.digest then
  call('HDEL', RECORD .. first, 'call') -- it is not to be withdrawn
end
if known then return { known == args.digest and 'exists' or 'conflict' } end

local _, stored_already = stored_cut(first, args.cuts)
local missing, image_bytes = missing_images(first, args.images)
local only_asks = not ARGV[3] or #missing > 0
local refused = not args.admitted
  and (capacity_refusal(first, args.lane, count) or budget_refusal())
  or bytes_refusal(first, args.bytes + image_bytes - stored_already + count * INDEX_BYTES,
    args.bytes + image_bytes, ADMITTED, args.account.key_bytes, args.account.user_bytes,
    args.account.subject)
  or not args.admitted and charge_rate(count, only_asks)
if refused then
  tally(args.model, 'refused', refused[1])
  return refused
end
if only_asks then return { 'admitted', missing } end

local body = cjson.decode(ARGV[3])
local function text(index) return ARGV[4 + index] end

if args.group then
  call('HSET', GROUP .. args.group, 'size', count, 'open', count)
  for name, index in pairs(body.shared) do
    call('HSET', GROUP .. args.group, name, text(index))
  end
  call('PEXPIRE', GROUP .. args.group, args.timeout + args.retention)
  weigh_group(args.group)
end

for _, new in ipairs(body.generations) do
  local g = {
    address = new.address, seq = -1, deadline = now + args.timeout, unwatched = args.unwatched,
    model = args.model, lane = args.lane, rank = args.rank, created = now,
    retention = args.retention, tokens = 0, job = args.job,
  }
  drop_conversation(g.address) -- of an earlier one with this id, which the sweep has yet to miss
  set(g, 'digest', args.digest, 'deadline', g.deadline, 'unwatched', g.unwatched, 'model', g.model,
    'rank', g.rank, 'created', now, 'retention', g.retention, 'seq', 0, 'call', args.call,
    'class', args.class, 'job', args.job, 'lane', g.lane, 'version', VERSION,
    'min_version', OLDEST_READER, unpack(new.fields))
  for field, index in pairs(new.texts) do set(g, field, text(index)) end
  if body.conversation then add_conversation(g.address, args.cuts, text(body.conversation)) end
  for field, value in pairs(args.account) do set(g, field, value) end
  g.part = get(g, 'part')
  enlist(g)
  renew_watch(g)
  emit(g, 'accepted', { 'model', g.model })
  call('PEXPIREAT', RECORD .. g.address, g.deadline + g.retention)
  call('PEXPIREAT', LOG .. g.address, g.deadline + g.retention)
  enqueue(g)
  if args.group then set(g, 'group', args.group) end
  weigh(g.address)
  settle(g) -- a stop may have come first
end
place(args.lane)
return { 'created', tasks }
