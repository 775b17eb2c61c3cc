-- Looks after the generations that no worker does. Any gateway may run it at any time.
-- Arguments: patience (ms for which one that can't be attached to may stay unwatched), refused
--   ({call, addresses, group} for each call whose caller was told that it had failed).
-- Answer: {tasks, the time, 1 if more is due}.
-- @include accounts/bytes, lifecycle/conversations, lifecycle/images, placement/turns
-- @include lifecycle/record, lifecycle/transitions
-- @include placement/placement, placement/preemption, placement/slots
local OUTAGE_MS = 1000
local ROUND_MS = 100 -- however many gateways there are, the queues are searched this often
local BAR_MS = 5000 -- how long a worker that left a task unclaimed gets no more
local STRANDED_MS = 10000 -- how long a reply waits for a worker that can continue it
local BATCH = 500
local SMALL_BATCH = 100 -- of what can wait: a longer script would hold up the workers' appends

-- If nobody could sweep, nobody could renew: leases get time to catch up.
local last_sweep, grace_until, last_round = read_fields(SWEEP, 'ran', LEASE_GRACE, 'round')
grace_until = tonumber(grace_until) or 0
if now - (tonumber(last_sweep) or 0) > OUTAGE_MS then grace_until = now + LEASE_MS end
call('HSET', SWEEP, 'ran', now, LEASE_GRACE, grace_until)
record_contact()

-- Nobody knows of it, so nobody is told of its end, and its id is free for another try.
local function withdraw(refused)
  local first = RECORD .. refused.addresses[1]
  if call('HGET', first, 'call') ~= refused.call then return end
  for _, address in ipairs(refused.addresses) do
    local g = load(address)
    call('HDEL', RECORD .. address, 'webhook', 'usage_days')
    if g and g.state ~= 'done' then finish(g, 'error', failure('unavailable', 'it was refused')) end
    keep_images(address, 0)
    call('DEL', RECORD .. address, LOG .. address)
    weigh(address)
  end
  if refused.group then
    call('DEL', GROUP .. refused.group)
    weigh_group(refused.group)
  end
end

-- Tasks are sent one a round trip, so a worker may be long in getting to this one. If it has got
-- to much later ones, this task was lost. If it claims nothing, it must not attract more.
local function review_reservation(g)
  local worker = member(g.reserved)
  local is_claiming = worker and now < worker.claimed_at + RESERVATION_MS
  if is_claiming and worker.claimed_up_to < g.reserved_at + RESERVATION_MS then
    return look_again(g, DUE, now + RESERVATION_MS / 2)
  end
  if worker and not is_claiming and call('ZCARD', LOAD .. g.lane) > 1 then
    worker.barred = true
    call('HSET', MEMBER .. worker.id, 'barred_until', now + BAR_MS)
  end
  enqueue(g, true)
end

-- With no worker at all it waits, as any request does.
local function review_first(g)
  local function is_able(worker) return can_continue(worker, g) end
  if find_worker(g.lane, LOAD_STEPS, is_able)
    or not find_worker(g.lane, LOAD_STEPS, function() return true end) then
    call('HDEL', RECORD .. g.address, 'stranded')
  elseif call('HSETNX', RECORD .. g.address, 'stranded', now) == 0
    and now - get(g, 'stranded') >= STRANDED_MS then
    return finish(g, 'error', failure('unavailable', 'no worker can continue this reply: those '
      .. 'that serve the model have other weights or settings, a smaller context, or are too old'))
  end
  look_again(g, DUE, now + WATCH_MS / 2)
end

local function review_queued(g)
  if g.reserved then
    review_reservation(g)
  elseif not g.queued_at then -- queued before there was placement
    enqueue(g)
  elseif call('ZSCORE', FIRST .. g.lane, g.address) then
    review_first(g)
  else
    look_again(g, WAITS, g.unwatched == 'run' and g.deadline or now + WATCH_MS)
  end
end

-- Its gateway may only be frozen, or cut off from Redis, and come back for it.
local function review_paused(g)
  if g.unwatched ~= 'stop' then return look_again(g, WAITS, g.deadline) end
  local patient_until = g.watched + args.patience
  if now < patient_until then return look_again(g, WAITS, patient_until) end
  finish(g, 'error', failure('unavailable', 'the gateway that was relaying this reply was lost'))
end

for _, refused in ipairs(args.refused) do withdraw(refused) end

local is_behind = false
local function due_in(set, most)
  local due = call('ZRANGE', set, 0, now - 1, 'BYSCORE', 'LIMIT', 0, most)
  is_behind = is_behind or #due == most
  return ipairs(due)
end

local function review(set, address)
  local g = with_placement(load(address))
  if not g or g.state == 'done' then
    call('ZREM', set, address)
  elseif now < grace_until and now < g.deadline then
    look_again(g, set, grace_until)
  elseif g.state == 'running' then
    recover(g)
  elseif settle(g) then
    review_queued(g)
  elseif g.state == 'paused' then
    review_paused(g)
  end
end

-- Earlier releases kept no list of the unfinished, but had them all in DUE.
local cursor = call('HGET', SWEEP, 'listed_up_to')
if cursor ~= '0' then
  local scanned = call('ZSCAN', DUE, cursor or '0', 'COUNT', BATCH)
  for i = 1, #scanned[2], 2 do
    local state = call('HGET', RECORD .. scanned[2][i], 'state')
    if state then list(UNFINISHED, 0, state .. ' ' .. scanned[2][i]) end
  end
  call('HSET', SWEEP, 'listed_up_to', scanned[1])
end

for _, address in due_in(DUE, BATCH) do review(DUE, address) end
for _, address in due_in(WAITS, SMALL_BATCH) do review(WAITS, address) end
for _, item in due_in(ITEMS, SMALL_BATCH) do
  free(item)
  drop_conversation(item)
end

last_round = tonumber(last_round) or 0
if math.abs(now - last_round) >= ROUND_MS then
  call('HSET', SWEEP, 'round', now)
  measure_capacity()
  -- Each second, since a task may still be on its way to a worker that has gone.
  if now >= grace_until and math.floor(now / 1000) ~= math.floor(last_round / 1000) then
    for _, id in ipairs(call('ZRANGE', WORKERS, now - MODEL_MEMORY_MS, now, 'BYSCORE')) do
      dismiss(id)
    end
  end
  for _, lane in ipairs(call('ZRANGE', LANES, now, '+inf', 'BYSCORE')) do
    place(lane, BATCH)
    if #tasks < PLACE_BATCH then preempt(lane) end
  end
end
return { tasks, now, is_behind and 1 or 0 }
