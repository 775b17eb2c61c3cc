-- The changes between queued, running, paused and done.
local ABANDON_MS = 5000 -- how long one that can't be attached to may stay paused

-- Every change of state ends the previous claim, which is what fences its worker out.
local function enter(g, state, fence)
  if g.state == 'queued' then redis.call('ZREM', QUEUE .. g.model, g.address) end
  for _, tag in ipairs({ key_tag(g.address), owner_of(g.address) }) do
    if state == 'queued' then
      index(OPEN .. tag, g.deadline, g)
    elseif state ~= 'running' then
      redis.call('ZREM', OPEN .. tag, g.address)
    end
  end
  close_gate(g)
  g.state, g.fence = state, fence or ''
  set(g, 'state', state, 'fence', g.fence)
end

-- Returns what the caller needs to send the Celery task.
local function enqueue(g, resend_ms)
  local rank = g.seq > 0 and RESUMED_RANK or g.rank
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

local function finish(g, reason, error)
  local prompt_tokens, cached_tokens = read_fields(RECORD .. g.address, 'prompt_tokens',
    'cached_tokens')
  prompt_tokens, cached_tokens = prompt_tokens or 0, cached_tokens or 0
  emit(g, done_event(g, reason, error, prompt_tokens, cached_tokens))
  enter(g, 'done')
  set(g, 'seq', g.seq, 'finish_reason', reason)
  tally(g.model, 'finished', reason)
  tally(g.model, 'tokens', 'prompt', prompt_tokens)
  tally(g.model, 'tokens', 'cached', cached_tokens)
  redis.call('ZREM', DUE, g.address)
  redis.call('DEL', STOP .. g.address)
  redis.call('PEXPIRE', RECORD .. g.address, g.retention)
  redis.call('PEXPIRE', LOG .. g.address, g.retention)
  local group = get(g, 'group')
  if group and redis.call('HINCRBY', GROUP .. group, 'open', -1) <= 0 then
    redis.call('PEXPIRE', GROUP .. group, g.retention)
  end
  list_as_done(g)
  close_account(g, reason, error, prompt_tokens, cached_tokens)
end

-- Sweeps and heartbeats come several times a second. If none has, Redis was away, and a watch
-- that lapsed meanwhile says nothing about its viewers.
local SILENCE_MS = 800

local function in_watch_grace()
  local heard, grace_until = read_fields(SWEEP, 'heard', WATCH_GRACE)
  return now - (heard or now) > SILENCE_MS or now < (tonumber(grace_until) or 0)
end

local function record_contact()
  if now - (redis.call('HGET', SWEEP, 'heard') or now) > SILENCE_MS then
    redis.call('HSET', SWEEP, WATCH_GRACE, now + WATCH_MS)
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
    and not in_watch_grace() then
    pause(g)
  end
  return g.state == 'queued' or g.state == 'running'
end

local function renew_watch(g)
  g.watched = now + WATCH_MS
  set(g, 'watched', g.watched)
end
