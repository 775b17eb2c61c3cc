-- Reading and writing a job's record, and the sorted sets that list jobs.
-- In every script `g` is one job, as `load` returns it.

-- Stored fields whose names, fixed by the format, don't say what they hold.
ISOLATED = 'on_trial' -- in a record: 1 while it runs alone because of its strikes
ROUTE_DATA = 'note' -- in a record: what a route keeps with it
LEASE_GRACE = 'grace' -- in SWEEP: until when a lapsed lease is overlooked
WATCH_GRACE = 'excused' -- in SWEEP: until when a lapsed watch is overlooked

function load(address)
  local state, seq, fence, deadline, watched, unwatched, model, rank, created, retention, tokens,
    last_token, lane, job, part = read_fields(RECORD .. address, 'state', 'seq', 'fence', 'deadline', 'watched',
    'unwatched', 'model', 'rank', 'created', 'retention', 'completion_tokens', 'last_token',
    'lane', 'job', 'part')
  if not state then return nil end
  -- The short path of append.lua writes only tokens, and only to the log.
  local unrecorded = state == 'running' and call('XLEN', LOG .. address) - 1 - seq or 0
  unrecorded = math.max(unrecorded, 0)
  return {
    address = address, state = state, seq = seq + unrecorded, fence = fence,
    deadline = tonumber(deadline), watched = tonumber(watched), unwatched = unwatched,
    model = model, rank = tonumber(rank), created = tonumber(created),
    retention = tonumber(retention), tokens = (tonumber(tokens) or 0) + unrecorded,
    last_token = tonumber(last_token), lane = lane or model, job = job or 'generate',
    part = part,
  }
end

function get(g, field) return call('HGET', RECORD .. g.address, field) end
function set(g, ...) call('HSET', RECORD .. g.address, ...) end
-- An address, and if it is a group's, those of its generations.
function with_members(address)
  local addresses = { address }
  for member = 0, (tonumber(call('HGET', GROUP .. address, 'size')) or 0) - 1 do
    table.insert(addresses, address .. '-' .. member)
  end
  return addresses
end

function outcome_of(g) return g.state == 'done' and get(g, 'finish_reason') or g.state end

-- Until its gate lapses, a claim may append tokens without a look at its record.
local GATE_MS = 1000

-- Returns whether it could: not once the deadline has passed or the watch has lapsed.
function open_gate(g)
  local ends = math.min(now + GATE_MS, g.deadline, g.unwatched == 'run' and g.deadline or g.watched)
  return ends > now and call('SET', GATE .. g.address, g.fence, 'PXAT', digits(ends))
end

-- For a gate that has only lapsed, at a third of the cost of a `load`.
function reopen_gate(address, fence)
  local holder, deadline, watched, unwatched = read_fields(RECORD .. address, 'fence', 'deadline',
    'watched', 'unwatched')
  return holder == fence and open_gate({
    address = address, fence = fence, deadline = tonumber(deadline), watched = tonumber(watched),
    unwatched = unwatched,
  })
end

-- Whatever ends a claim calls this, so that its worker's next append looks at the record.
function close_gate(g)
  call('DEL', GATE .. g.address)
  set(g, 'seq', digits(g.seq), 'completion_tokens', digits(g.tokens))
end

-- The last seq of a generation that is running, for less than a `load`. Nil in any other state.
function running_seq(address)
  local state, seq = read_fields(RECORD .. address, 'state', 'seq')
  if state == 'running' then return math.max(seq, call('XLEN', LOG .. address) - 1) end
end

function index(key, score, g)
  call('ZADD', key, score, g.address)
  keep(key, math.max(g.deadline, now) + g.retention)
end

-- When the sweep must next look at it: in DUE if it has a slot or is owed the next, and else in
-- WAITS. So no length of queue delays the sight of a lapsed lease.
function look_again(g, set, time)
  call('ZREM', set == DUE and WAITS or DUE, g.address)
  index(set, math.min(time, g.deadline), g)
end
