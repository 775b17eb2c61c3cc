-- Says that a worker is alive, or has left; renews the leases that are still its own; places.
-- Arguments: info (a WorkerInfo as JSON text), claims (addresses by fence).
-- Answer: {tasks, the fences of the claims to hand over, since a slot is kept for each}.
local info = cjson.decode(args.info)
local id, model = info.id, info.model
local alive_until = info.alive and now + LEASE_MS or now - 1

-- Tasks from before placement wait in a queue for the whole model. The sweep adopts their records.
if call('EXISTS', MEMBER .. id) == 0 then
  local queue = CELERY .. 'model:' .. model
  call('DEL', queue, queue .. '\6\0223', queue .. '\6\0226', queue .. '\6\0229',
    CELERY .. '_kombu.binding.model:' .. model,
    CELERY .. '_kombu.binding_permanent.model:' .. model)
end

call('SET', WORKER .. id, args.info, 'PXAT', alive_until + MODEL_MEMORY_MS)
call('HSET', MEMBER .. id, 'model', model, 'name', info.name, 'slots', info.slots,
  'weights', info.weights, 'config', info.config, 'context', info.context, 'version', info.version,
  'taking', info.available and not info.draining and info.slots > 0 and 1 or 0,
  'alive_until', alive_until)
call('PEXPIREAT', MEMBER .. id, alive_until + MODEL_MEMORY_MS)
call('ZADD', WORKERS, alive_until, id)
call('ZADD', MODELS, 'GT', alive_until, model)
for _, key in ipairs({ WORKERS, MODELS }) do
  call('ZREMRANGEBYSCORE', key, 0, now - MODEL_MEMORY_MS)
  keep(key, alive_until + MODEL_MEMORY_MS)
end
record_contact()
local worker = member(id)
sort_in(worker)
if worker.serving then list(CONTEXTS .. model, -worker.context, id) end

-- Tokens are counted here, and only while somebody waits, so that an append need not.
local contended, charged, own, lease = is_contended(model), {}, {}, digits(alive_until)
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
        list(FIRST .. model, BAND + g.created, address)
      end
    else
      recover(g)
    end
  end
end
for _, address in pairs(charged) do reorder(model, address) end

if not info.alive then
  dismiss(id)
  return { {}, {} } -- it may not live to send a task
end
if worker.taken > #own then review_slots(worker) end
place(model)

local leaving = {}
for _, g in ipairs(info.draining and own or {}) do
  if get(g, 'reserved') then table.insert(leaving, g.fence) end
end
return { tasks, leaving }
