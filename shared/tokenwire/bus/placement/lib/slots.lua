-- The workers' slots. A worker is a *member* of a lane for each kind of job: see messages.py.
-- A slot is taken from its reservation to the end of the attempt.
-- @include placement/turns
LOAD_STEPS = 512 -- in LOAD, a full worker's rank
local LATE_MS = 10000 -- for how long a silent worker may only be cut off from Redis
local members = {} -- as read in this call

-- A worker as placement sees it, or nil if it is long gone.
function member(id)
  if not members[id] then
    local lane, name, slots, weights, config, context, version, taking, alive_until, barred_until,
      placed_at, claimed_at, claimed_up_to = read_fields(MEMBER .. id, 'model', 'name', 'slots',
      'weights', 'config', 'context', 'version', 'taking', 'alive_until', 'barred_until',
      'placed_at', 'claimed_at', 'claimed_up_to')
    members[id] = lane and {
      id = id, lane = lane, name = name, slots = tonumber(slots), weights = weights,
      config = config, context = tonumber(context), version = tonumber(version),
      serving = taking == '1' and tonumber(alive_until) > now,
      expected = taking == '1' and tonumber(alive_until) > now - LATE_MS,
      barred = (tonumber(barred_until) or 0) > now, placed_at = tonumber(placed_at) or 0,
      claimed_at = tonumber(claimed_at) or 0, claimed_up_to = tonumber(claimed_up_to) or 0,
      taken = call('SCARD', SLOTS .. id),
    } or nil
  end
  return members[id]
end

function largest_context(lane)
  while true do
    local id = first_of(CONTEXTS .. lane)
    local worker = id and member(id)
    if not id or worker and worker.expected then return id and worker.context or 0 end
    call('ZREM', CONTEXTS .. lane, id)
  end
end

-- Whether a worker would continue a reply with the very tokens that its first worker would have.
function can_continue(worker, g)
  g.needs = g.needs or call('HMGET', RECORD .. g.address, 'weights', 'config', 'context',
    'min_version', 'prompt_tokens', 'min_context')
  local weights, config, context, version, prompt, min_context = unpack(g.needs)
  -- If the workers that could hold its prompt have gone, the largest that is left refuses it.
  if min_context and worker.context < math.min(min_context, largest_context(g.lane)) then
    return false
  end
  return worker.weights == (weights or worker.weights)
    and worker.config == (config or worker.config)
    and worker.context >= (tonumber(context) or (prompt or 0) + g.tokens + 1)
    and worker.version >= (tonumber(version) or 0)
end

-- Of workers with the same load, the one that was given work longest ago comes first.
function sort_in(worker)
  if worker.serving then
    local load = math.floor(LOAD_STEPS * math.min(1, worker.taken / worker.slots))
    list(LOAD .. worker.lane, digits(load * BAND + worker.placed_at), worker.id)
  else
    call('ZREM', LOAD .. worker.lane, worker.id)
  end
end

function take_slot(id, address)
  local worker = member(id)
  local added = call('SADD', SLOTS .. id, address)
  call('PEXPIRE', SLOTS .. id, LONGEST_MS)
  if worker then
    worker.taken, worker.placed_at = worker.taken + added, now
    call('HSET', MEMBER .. id, 'placed_at', now)
    sort_in(worker)
  end
end

function free_slot(id, address)
  local worker = member(id)
  local removed = call('SREM', SLOTS .. id, address)
  if worker then
    worker.taken = worker.taken - removed
    sort_in(worker)
  end
end

function drop_reservation(g)
  free_slot(g.reserved, g.address)
  call('HDEL', RECORD .. g.address, 'reserved')
  g.reserved = nil
end

-- Adds to `g` what placement keeps in its record. The oldest records have none of it.
function with_placement(g)
  if g and not g.class then
    local class, weight, holder, reserved, reserved_at, queued_at = read_fields(RECORD .. g.address,
      'class', 'weight', 'holder', 'reserved', 'reserved_at', 'queued_at')
    g.class, g.weight = tonumber(class) or NORMAL_RANK, tonumber(weight) or 1
    g.holder, g.reserved = holder or nil, reserved or nil
    g.reserved_at, g.queued_at = tonumber(reserved_at), tonumber(queued_at)
  end
  return g
end
