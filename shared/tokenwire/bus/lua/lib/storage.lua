-- Reading and writing a generation's record, and the sorted sets that list generations.
-- In every script `g` is one generation, as `load` returns it.
local clock = call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

-- Stored fields whose names, fixed by the format, don't say what they hold.
local ISOLATED = 'on_trial' -- in a record: 1 while it runs alone because of its strikes
local METADATA = 'note' -- in a record: what a route keeps with it
local LEASE_GRACE = 'grace' -- in SWEEP: until when a lapsed lease is overlooked
local WATCH_GRACE = 'excused' -- in SWEEP: until when a lapsed watch is overlooked

local function read_fields(key, ...) return unpack(redis.call('HMGET', key, ...)) end

local function load(address)
  local state, seq, fence, deadline, watched, unwatched, model, rank, created, retention, tokens,
    last_token = read_fields(RECORD .. address, 'state', 'seq', 'fence', 'deadline', 'watched',
    'unwatched', 'model', 'rank', 'created', 'retention', 'completion_tokens', 'last_token')
  if not state then return nil end
  -- The short path of append.lua writes only tokens, and only to the log.
  local unrecorded = state == 'running' and call('XLEN', LOG .. address) - 1 - seq or 0
  unrecorded = math.max(unrecorded, 0)
  return {
    address = address, state = state, seq = seq + unrecorded, fence = fence,
    deadline = tonumber(deadline), watched = tonumber(watched), unwatched = unwatched,
    model = model, rank = tonumber(rank), created = tonumber(created),
    retention = tonumber(retention), tokens = (tonumber(tokens) or 0) + unrecorded,
    last_token = tonumber(last_token),
  }
end

local function get(g, field) return call('HGET', RECORD .. g.address, field) end
local function set(g, ...) call('HSET', RECORD .. g.address, ...) end
local function id_of(g) return (string.match(g.address, '%.(.*)')) end

-- Until its gate lapses, a claim may append tokens without a look at its record.
local GATE_MS = 1000

-- Returns whether it could: not once the deadline has passed or the watch has lapsed.
local function open_gate(g)
  local ends = math.min(now + GATE_MS, g.deadline, g.unwatched == 'run' and g.deadline or g.watched)
  return ends > now and call('SET', GATE .. g.address, g.fence, 'PXAT', digits(ends))
end

-- For a gate that has only lapsed, at a third of the cost of a `load`.
local function reopen_gate(address, fence)
  local holder, deadline, watched, unwatched = read_fields(RECORD .. address, 'fence', 'deadline',
    'watched', 'unwatched')
  return holder == fence and open_gate({
    address = address, fence = fence, deadline = tonumber(deadline), watched = tonumber(watched),
    unwatched = unwatched,
  })
end

-- Whatever ends a claim calls this, so that its worker's next append looks at the record.
local function close_gate(g)
  call('DEL', GATE .. g.address)
  set(g, 'seq', digits(g.seq), 'completion_tokens', digits(g.tokens))
end

-- The last seq of a generation that is running, for less than a `load`. Nil in any other state.
local function running_seq(address)
  local state, seq = read_fields(RECORD .. address, 'state', 'seq')
  if state == 'running' then return math.max(seq, call('XLEN', LOG .. address) - 1) end
end

local function key_tag(address) return string.sub(address, 1, 16) end
local function owner_of(address) return (string.match(address, '[^.]*')) end

-- Shared keys live as long as the longest-lived thing in them.
local function keep(key, time)
  if call('PEXPIRETIME', key) < time then call('PEXPIREAT', key, time) end
end

local function index(key, score, g)
  call('ZADD', key, score, g.address)
  keep(key, math.max(g.deadline, now) + g.retention)
end

-- When the sweep must next look at it: in DUE if it has a slot or is owed the next, and else in
-- WAITS. So no length of queue delays the sight of a lapsed lease.
local function look_again(g, set, time)
  call('ZREM', set == DUE and WAITS or DUE, g.address)
  index(set, math.min(time, g.deadline), g)
end
