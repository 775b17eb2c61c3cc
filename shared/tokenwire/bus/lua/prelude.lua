-- The state changes that the scripts share. Events and requests pass through as strings:
-- cjson would round 64-bit seeds and turn [] into {}.
local args = cjson.decode(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local RESUMED = 0 -- the rank of a generation that has begun: ahead of all new work
local ABANDON_MS = 5000 -- how long one that can't be attached to may stay paused

-- Shared keys live as long as the longest-lived thing in them.
local function keep(key, time)
  if redis.call('PEXPIRETIME', key) < time then redis.call('PEXPIREAT', key, time) end
end

local function load(address)
  local f = redis.call('HMGET', RECORD .. address, 'state', 'seq', 'fence', 'deadline',
    'watched', 'unwatched', 'model', 'rank', 'created', 'retention', 'completion_tokens',
    'last_token')
  if not f[1] then return nil end
  return {
    address = address, state = f[1], seq = tonumber(f[2]), fence = f[3],
    deadline = tonumber(f[4]), watched = tonumber(f[5]), unwatched = f[6], model = f[7],
    rank = tonumber(f[8]), created = tonumber(f[9]), retention = tonumber(f[10]),
    tokens = tonumber(f[11]) or 0, last_token = tonumber(f[12]),
  }
end

local function get(g, field) return redis.call('HGET', RECORD .. g.address, field) end
local function set(g, ...) redis.call('HSET', RECORD .. g.address, ...) end
local function id_of(g) return (string.match(g.address, '%.(.*)')) end

local function owner_of(address) return (string.match(address, '[^.]*')) end

local function index(key, score, g)
  redis.call('ZADD', key, score, g.address)
  keep(key, math.max(g.deadline, now) + g.retention)
end

-- The time in the entry id tells an event from one written in its place after Redis lost data.
local STAMP = '-' .. digits(now)

-- The caller stores the new seq.
local function emit(g, event)
  local entry = digits(g.seq + 1) .. STAMP
  redis.call('XADD', LOG .. g.address, entry, 'event', event)
  g.seq = g.seq + 1
  redis.call('PUBLISH', CHANNEL .. g.address, entry .. ' ' .. event)
end

-- Every change of state ends the previous claim, which is what fences its worker out.
local function enter(g, state, fence)
  if g.state == 'queued' then redis.call('ZREM', QUEUE .. g.model, g.address) end
  if state == 'queued' then
    index(OPEN .. owner_of(g.address), g.deadline, g)
  elseif state ~= 'running' then
    redis.call('ZREM', OPEN .. owner_of(g.address), g.address)
  end
  g.state, g.fence = state, fence or ''
  set(g, 'state', state, 'fence', g.fence)
end

-- Returns what the caller needs to send the Celery task.
local function enqueue(g, resend_ms)
  local rank = g.seq > 0 and RESUMED or g.rank
  enter(g, 'queued')
  set(g, 'resend_at', now + (resend_ms or RESEND_MS))
  index(QUEUE .. g.model, rank * 1e13 + g.created, g)
  index(DUE, math.min(now + WATCH_MS, g.deadline), g)
  return { g.address, g.model, rank }
end

local function pause(g)
  enter(g, 'paused')
  tally(g.model, 'pauses', '')
  index(DUE, g.unwatched == 'stop' and math.min(now + ABANDON_MS, g.deadline) or g.deadline, g)
end

local function failure(code, message)
  return string.format('{"code":"%s","message":"%s"}', code, message)
end

-- `done` is made from the record alone, so a generation can end without a worker.
local function finish(g, reason, error)
  local f = redis.call('HMGET', RECORD .. g.address, 'tail', 'prompt_tokens', 'cached_tokens',
    'claimed', 'first_token')
  emit(g, string.format(
    '{"type":"done","id":"%s","seq":%d,"finish_reason":"%s",%s,' ..
    '"usage":{"prompt_tokens":%d,"cached_tokens":%d,"completion_tokens":%d},' ..
    '"timings":{"queue_ms":%d,"first_token_ms":%s,"total_ms":%d}%s}',
    id_of(g), g.seq + 1, reason, f[1] or '"text":""', f[2] or 0, f[3] or 0, g.tokens,
    (f[4] or now) - g.created, f[5] and tostring(f[5] - g.created) or 'null', now - g.created,
    error and ',"error":' .. error or ''))
  enter(g, 'done')
  set(g, 'seq', g.seq, 'finish_reason', reason)
  tally(g.model, 'finished', reason)
  tally(g.model, 'tokens', 'prompt', f[2] or 0)
  tally(g.model, 'tokens', 'cached', f[3] or 0)
  redis.call('ZREM', DUE, g.address)
  redis.call('DEL', STOP .. g.address)
  redis.call('PEXPIRE', RECORD .. g.address, g.retention)
  redis.call('PEXPIRE', LOG .. g.address, g.retention)
  local group = get(g, 'group')
  if group and redis.call('HINCRBY', GROUP .. group, 'open', -1) <= 0 then
    redis.call('PEXPIRE', GROUP .. group, g.retention)
  end
end

-- Sweeps and heartbeats come several times a second. If none has, Redis was away, and a watch
-- that lapsed meanwhile says nothing about its viewers.
local SILENCE_MS = 800

local function watches_excused()
  local f = redis.call('HMGET', SWEEP, 'heard', 'excused')
  return now - (f[1] or now) > SILENCE_MS or now < (tonumber(f[2]) or 0)
end

local function note_contact()
  if now - (redis.call('HGET', SWEEP, 'heard') or now) > SILENCE_MS then
    redis.call('HSET', SWEEP, 'excused', now + WATCH_MS)
  end
  redis.call('HSET', SWEEP, 'heard', now)
  redis.call('PEXPIRE', SWEEP, MODEL_MEMORY_MS)
end

-- Ends or pauses a generation that should not go on. Returns whether it may.
local function settle(g)
  if redis.call('EXISTS', STOP .. g.address) == 1 then
    finish(g, 'user_stopped')
  elseif now >= g.deadline then
    finish(g, 'error', failure('timeout',
      'not finished within its timeout of ' .. (g.deadline - g.created) / 1000 .. ' s'))
  elseif g.state ~= 'paused' and g.unwatched ~= 'run' and now > g.watched
    and not watches_excused() then
    pause(g)
  end
  return g.state == 'queued' or g.state == 'running'
end

-- Whether `count` more generations may queue. If not: the limit that is in the way, and its use.
local function refusal(address, model, count, limits)
  local open = redis.call('ZCOUNT', OPEN .. owner_of(address), now, '+inf')
  if limits.open and open + count > limits.open then return { 'open', open } end
  local waiting = redis.call('ZCARD', QUEUE .. model)
  if waiting + count > limits.queue then return { 'queue', waiting } end
end

local function watch(g)
  g.watched = now + WATCH_MS
  set(g, 'watched', g.watched)
end
