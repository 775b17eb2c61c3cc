-- Says that a worker is alive, or has left; renews the leases that are still its own; places.
-- Arguments: info (a WorkerInfo as JSON text); id, lane and slots (of one of its memberships);
--   claims (addresses by fence).
-- Answer: {tasks, the fences of the claims to hand over, since a slot is kept for each}.
-- @include lifecycle/record, lifecycle/transitions, placement/placement, placement/slots
-- @include placement/turns
local info = cjson.decode(args.info)
local id, lane = args.id, args.lane
local alive_until = info.alive and now + LEASE_MS or now - 1

if call('EXISTS', MEMBER .. id) == 0 then
  local queue = EARLIER_MODEL_QUEUE .. lane
  call('DEL', CELERY .. queue, CELERY .. queue .. '\6\0223', CELERY .. queue .. '\6\0226',
    CELERY .. queue .. '\6\0229', CELERY .. '_kombu.binding.' .. queue,
    CELERY .. '_kombu.binding_permanent.' .. queue)
end

if id == info.id then call('SET', WORKER .. id, args.info, 'PXAT', alive_until + MODEL_MEMORY_MS) end
call('HSET', MEMBER .. id, 'model', lane, 'name', info.name, 'slots', args.slots,
  'weights', info.weights, 'config', info.config, 'context', info.context, 'version', info.version,
  'taking', info.available and not info.draining and args.slots > 0 and 1 or 0,
  'alive_until', alive_until)
call('PEXPIREAT', MEMBER .. id, alive_until + MODEL_MEMORY_MS)
call('ZADD', WORKERS, alive_until, id)
call('ZADD', LANES, 'GT', alive_until, lane)
for _, key in ipairs({ WORKERS, LANES }) do
  call('ZREMRANGEBYSCORE', key, 0, now - MODEL_MEMORY_MS)
  keep(key, alive_until + MODEL_MEMORY_MS)
end
record_contact()
local worker = member(id)
sort_in(worker)
if worker.serving then list(CONTEXTS .. lane, -worker.context, id) end

-- Tokens are counted here, and only while somebody waits, so that an append need not.
local contended, charged, own, lease = is_contended(lane), {}, {}, digits(alive_until)
local only_renews = info.alive and info.available and not (info.draining or contended)
for fence, address in pairs(args.claims) do
  -- An open gate says that the claim holds, and that its deadline has not passed.
  local is_sure = only_renews and call('GET', GATE .. address) == fence
  local g = not is_sure and load(address)
  if is_sure then
    own[#own + 1] = { address = address, fence = fence }
    call('ZADD', DUE, lease, address)
  -- A timeout holds even for one that is stuck before its first step.
  elseif g and g.fence == fence and (now < g.deadline or settle(g)) then
    if info.alive and info.available then
      own[#own + 1] = g
      call('ZADD', DUE, lease, address)
      if contended and g.tokens > 0 then
        charge(g)
        charged[owner_of(address)] = address
      end
      if info.draining and not get(g, 'reserved') then
        list(FIRST .. lane, BAND + g.created, address)
      end
    else
      recover(g)
    end
  end
end
for _, address in pairs(charged) do reorder(lane, address) end

if not info.alive then
  dismiss(id)
  return { {}, {} } -- it may not live to send a task
end
if worker.taken > #own then review_slots(worker) end
place(lane)

local leaving = {}
for _, g in ipairs(info.draining and own or {}) do
  if get(g, 'reserved') then table.insert(leaving, g.fence) end
end
return { tasks, leaving }
