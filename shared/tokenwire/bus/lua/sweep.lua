-- Looks after the generations that no worker does. Any gateway may run it at any time.
-- Arguments: patience (ms for which one that can't be attached to may stay unwatched), refused
--   ({call, addresses, group} for each call whose caller was told that it had failed).
-- Answer: {tasks, the time}.
local OUTAGE_MS = 1000
local ROUND_MS = 100 -- however many gateways there are, the queues are searched this often
local BAR_MS = 5000 -- how long a worker that left a task unclaimed gets no more
local STRANDED_MS = 10000 -- how long a reply waits for a worker that can continue it
local BATCH = 500

-- If nobody could sweep, nobody could renew: leases get time to catch up.
local last_sweep, grace_until, last_round = read_fields(SWEEP, 'ran', LEASE_GRACE, 'round')
grace_until = tonumber(grace_until) or 0
if now - (tonumber(last_sweep) or 0) > OUTAGE_MS then grace_until = now + LEASE_MS end
redis.call('HSET', SWEEP, 'ran', now, LEASE_GRACE, grace_until)
record_contact()

local function look_again(g, time) index(DUE, math.min(time, g.deadline), g) end

-- Nobody knows of it, so nobody is told of its end, and its id is free for another try.
local function withdraw(call)
  local first = RECORD .. call.addresses[1]
  if redis.call('HGET', first, 'call') ~= call.call then return end
  for _, address in ipairs(call.addresses) do
    local g = load(address)
    redis.call('HDEL', RECORD .. address, 'webhook', 'usage_days')
    if g and g.state ~= 'done' then finish(g, 'error', failure('unavailable', 'it was refused')) end
    redis.call('DEL', RECORD .. address, LOG .. address)
  end
  if call.group then redis.call('DEL', GROUP .. call.group) end
end

-- Tasks are sent one a round trip, so a worker may be long in getting to this one. If it has got
-- to much later ones, this task was lost. If it claims nothing, it must not attract more.
local function review_reservation(g)
  local worker = member(g.reserved)
  local is_claiming = worker and now < worker.claimed_at + RESERVATION_MS
  if is_claiming and worker.claimed_up_to < g.reserved_at + RESERVATION_MS then
    return look_again(g, now + RESERVATION_MS / 2)
  end
  if worker and not is_claiming and redis.call('ZCARD', LOAD .. g.model) > 1 then
    worker.barred = true
    redis.call('HSET', MEMBER .. worker.id, 'barred_until', now + BAR_MS)
  end
  enqueue(g, true)
end

-- With no worker at all it waits, as any request does.
local function review_first(g)
  local function is_able(worker) return can_continue(worker, g) end
  if find_worker(g.model, LOAD_STEPS, is_able)
    or not find_worker(g.model, LOAD_STEPS, function() return true end) then
    redis.call('HDEL', RECORD .. g.address, 'stranded')
  elseif redis.call('HSETNX', RECORD .. g.address, 'stranded', now) == 0
    and now - get(g, 'stranded') >= STRANDED_MS then
    return finish(g, 'error', failure('unavailable', 'no worker can continue this reply: those '
      .. 'that serve the model have other weights or settings, a smaller context, or are too old'))
  end
  look_again(g, now + WATCH_MS / 2)
end

local function review_queued(g)
  if g.reserved then
    review_reservation(g)
  elseif not g.queued_at then -- queued before there was placement
    enqueue(g)
  elseif redis.call('ZSCORE', FIRST .. g.model, g.address) then
    review_first(g)
  else
    look_again(g, now + (g.unwatched == 'run' and 10 or 1) * WATCH_MS)
  end
end

-- Its gateway may only be frozen, or cut off from Redis, and come back for it.
local function review_paused(g)
  if g.unwatched ~= 'stop' then return look_again(g, g.deadline) end
  if now < g.watched + args.patience then return look_again(g, g.watched + args.patience) end
  finish(g, 'error', failure('unavailable', 'the gateway that was relaying this reply was lost'))
end

for _, call in ipairs(args.refused) do withdraw(call) end

for _, address in ipairs(redis.call('ZRANGE', DUE, 0, now, 'BYSCORE', 'LIMIT', 0, BATCH)) do
  local g = with_placement(load(address))
  if not g or g.state == 'done' then
    redis.call('ZREM', DUE, address)
  elseif now < grace_until and now < g.deadline then
    look_again(g, grace_until)
  elseif g.state == 'running' then
    recover(g)
  elseif settle(g) then
    review_queued(g)
  elseif g.state == 'paused' then
    review_paused(g)
  end
end

last_round = tonumber(last_round) or 0
if math.abs(now - last_round) >= ROUND_MS then
  redis.call('HSET', SWEEP, 'round', now)
  -- Each second, since a task may still be on its way to a worker that has gone.
  if now >= grace_until and math.floor(now / 1000) ~= math.floor(last_round / 1000) then
    for _, id in ipairs(redis.call('ZRANGE', WORKERS, now - MODEL_MEMORY_MS, now, 'BYSCORE')) do
      dismiss(id)
    end
  end
  for _, model in ipairs(redis.call('ZRANGE', MODELS, now, '+inf', 'BYSCORE')) do
    place(model, BATCH)
    if #tasks < PLACE_BATCH then give_way(model) end
  end
end
return { tasks, now }
