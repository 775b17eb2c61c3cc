-- Gives free slots to the generations that are next. A script that places answers with `tasks`,
-- a Task of messages.py each, and its caller sends them.
-- @include accounts/bytes, lifecycle/record, lifecycle/transitions, placement/slots
-- @include placement/turns
RESERVATION_MS = 2000 -- how long a task may be under way to a worker that claims nothing
PLACE_BATCH = 256 -- the most that one call places
local PREFIX_MS = 30 * 60 * 1000 -- how long a worker is thought to hold a prefix
local HINT_BYTES = 150
local PASSED_OVER = 8 -- how many keys, and owners of each, may wait for a larger worker than is free
local COMMON_USES = 3 -- a prefix that more requests begin with is no one chat's
tasks = {}

local function is_open(worker)
  return worker and worker.serving and not worker.barred and worker.taken < worker.slots
end

-- The least loaded of a model's workers that pass a test, up to a rank in LOAD.
function find_worker(lane, rank, passes)
  for offset = 0, math.huge, 8 do
    local ids = call('ZRANGE', LOAD .. lane, 0, (rank + 1) * BAND - 1, 'BYSCORE',
      'LIMIT', offset, 8)
    for _, id in ipairs(ids) do
      local worker = member(id)
      if worker and worker.serving and passes(worker) then return worker end
    end
    if #ids < 8 then return nil end
  end
end

local function has_room(lane) return find_worker(lane, LOAD_STEPS - 1, is_open) ~= nil end

-- The keys of a request's hints (prefixes.py): that of its chat, then its prefixes, longest first.
local function hints_of(g)
  local hints = {}
  if g.job == 'count' then return hints end -- they name members of the lane that generates
  for hint in string.gmatch(get(g, 'hints') or '', '%S+') do table.insert(hints, PREFIX .. hint) end
  return hints
end

local function parse_hint(value)
  local id, uses = string.match(value or '', '(%S+) (%d+)')
  return id, tonumber(uses) or 0
end

local function prefix_holder(hints)
  local known = #hints > 0 and call('MGET', unpack(hints)) or {}
  for i = 2, #known do
    if known[i] then
      local id, uses = parse_hint(known[i])
      call('SET', hints[i], id .. ' ' .. uses + 1, 'PX', PREFIX_MS)
      if uses < COMMON_USES then return id end
      break
    end
  end
  return (parse_hint(known[1]))
end

-- Only the whole prompt is remembered. A chat's next turn begins with it, and another chat that
-- shares the system prompt does not.
local function remember_prefix(g, worker)
  local hints, period = hints_of(g), math.floor(now / PREFIX_MS)
  for i = 1, math.min(2, #hints) do
    if hints[i] ~= PREFIX .. '-' then
      local known, uses = parse_hint(call('GET', hints[i]))
      if not known then
        add_overhead(g.address, 'hints ' .. period, HINT_BYTES, (period + 2) * PREFIX_MS)
      end
      call('SET', hints[i], worker.id .. ' ' .. uses, 'PX', PREFIX_MS)
    end
  end
end

local function is_much_busier(worker, least)
  return worker.taken - least.taken * worker.slots / least.slots > math.max(3, worker.slots / 8)
end

local function choose_worker(g)
  local function fits(worker) return is_open(worker) and can_continue(worker, g) end
  local least = find_worker(g.lane, LOAD_STEPS - 1, fits)
  if not least then return nil end
  local id = g.holder or prefix_holder(hints_of(g))
  local preferred = id and member(id)
  return fits(preferred) and not is_much_busier(preferred, least) and preferred or least
end

local function send(g)
  use_share(g)
  set(g, 'reserved_at', now)
  look_again(g, DUE, now + RESERVATION_MS)
  local key, subject = read_fields(RECORD .. g.address, 'key', 'subject')
  table.insert(tasks, { g.address, g.reserved, g.job, g.model, key, subject })
end

-- One that still runs on a draining worker gets its task once that worker has let go of it.
function reserve(g, worker)
  g.reserved = worker.id
  set(g, 'reserved', worker.id)
  take_slot(worker.id, g.address)
  remember_prefix(g, worker)
  if g.state == 'queued' then
    send(g)
  else
    call('ZREM', FIRST .. g.lane, g.address)
  end
end

-- The generation at an address in the queue, if it may run.
function load_waiting(lane, address)
  local g = with_placement(load(address))
  if g and g.lane == lane then
    if g.state == 'queued' and settle(g) then return g end
    if g.state == 'running' and call('ZSCORE', FIRST .. lane, address) then return g end
  end
  leave_queue(lane, address)
end

-- Those in FIRST can't all go to any worker, so up to `looks` of them are passed over.
local function place_first(lane, looks)
  for _, address in ipairs(call('ZRANGE', FIRST .. lane, 0, 0, 'BYSCORE')) do
    local g = load_waiting(lane, address)
    if g then send(g) end
  end
  local passed = 0
  while passed < looks and #tasks < PLACE_BATCH do
    local address = call('ZRANGE', FIRST .. lane, passed, passed)[1]
    if not address or not has_room(lane) then return end
    local g = load_waiting(lane, address)
    local worker = g and choose_worker(g)
    if worker then
      reserve(g, worker)
    elseif g then
      passed = passed + 1
    end
  end
end

-- Takes one job out of an owner's line, unless all must wait for a worker with more context. Those
-- that need one stand at the line's end, where they block nobody, but have had their turn.
local function place_head(lane, key, owner)
  local line = of(LINE, owner, lane)
  local long = call('ZRANGE', line, LONG_RANK * BAND, '+inf', 'BYSCORE', 'LIMIT', 0, 1)[1]
  local g = long and load_waiting(lane, long)
  local worker = g and choose_worker(g)
  local address = worker and long or first_of(line)
  if not worker and not (g and address == long) then
    g = address and load_waiting(lane, address)
    worker = g and choose_worker(g)
  end
  if worker then
    reserve(g, worker)
  elseif g and g.seq == 0 and get(g, 'min_context') then
    return false
  elseif g then -- its turn has come, and it must not block the others while it waits for a worker
    leave_queue(lane, address)
    go_first(g)
  elseif not address then -- Redis has evicted an owner's line
    call('ZREM', of(TURNS, key, lane), owner)
    reorder(lane, key .. key)
  end
  return true
end

local function place_next(lane)
  for _, key in ipairs(call('ZRANGE', of(TURNS, '', lane), 0, PASSED_OVER - 1)) do
    local owners = call('ZRANGE', of(TURNS, key, lane), 0, PASSED_OVER - 1)
    for _, owner in ipairs(#owners > 0 and owners or { key .. key }) do
      if place_head(lane, key, owner) then return true end
    end
  end
end

function place(lane, looks)
  place_first(lane, looks or 8)
  for _ = #tasks + 1, PLACE_BATCH do
    if not (first_of(of(TURNS, '', lane)) and has_room(lane) and place_next(lane)) then return end
  end
end

-- Frees a worker's slots of what is not its own any more, and takes back its reservations if it
-- won't claim them.
function review_slots(worker)
  for _, address in ipairs(call('SMEMBERS', SLOTS .. worker.id)) do
    local g = with_placement(load(address))
    if g and g.reserved == worker.id then
      if not worker.serving and g.state == 'queued' then
        enqueue(g, true)
      elseif not worker.serving then
        drop_reservation(g)
      end
    elseif not (g and g.state == 'running' and g.holder == worker.id) then
      free_slot(worker.id, address)
      if not g then leave_share(worker.lane, address) end
    end
  end
end

-- A worker's queue of tasks goes when the worker does.
function dismiss(id)
  call('DEL', TASKS .. id)
  local worker = member(id)
  if worker then
    sort_in(worker)
    review_slots(worker)
  end
end
