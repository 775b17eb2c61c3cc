-- The changes between queued, running, paused and done.
-- @include accounts/bytes, accounts/lists, accounts/metrics, accounts/spans, accounts/usage
-- @include accounts/webhooks, lifecycle/conversations, lifecycle/record, log/entries
-- @include placement/slots, placement/turns

-- Lets go of what the present state holds. A slot that is kept on another worker stays kept.
local function leave(g, next_state)
  with_placement(g)
  if g.state == 'queued' and next_state == 'running' then
    g.reserved = nil -- the claim goes on in its slot
  elseif g.state == 'queued' or g.state == 'running' then
    local had_slot = g.state == 'running' or g.reserved
    if g.state == 'running' then
      if next_state ~= 'done' or is_contended(g.lane) then charge(g) end
      if g.holder then free_slot(g.holder, g.address) end
      call('ZREM', FIRST .. g.lane, g.address)
    end
    if g.reserved and not (g.state == 'running' and next_state == 'queued') then
      drop_reservation(g)
    end
    if had_slot then leave_share(g.lane, g.address) end
    if g.state == 'queued' then leave_queue(g.lane, g.address) end
  end
end

-- Every change of state ends the previous claim, which is what fences its worker out.
function enter(g, state, fence)
  if g.state == 'queued' and state ~= 'running' then trace_unserved_wait(g) end
  leave(g, state)
  for _, tag in ipairs({ key_tag(g.address), owner_of(g.address) }) do
    if state == 'queued' and g.part ~= 'beside' then -- one piece at a time stands for its call
      index(OPEN .. tag, g.deadline, g)
    elseif state ~= 'running' then
      call('ZREM', OPEN .. tag, g.address)
    end
  end
  close_gate(g)
  if g.state then call('ZREM', UNFINISHED, g.state .. ' ' .. g.address) end
  if state ~= 'done' then list(UNFINISHED, 0, state .. ' ' .. g.address) end
  g.state, g.fence = state, fence or ''
  set(g, 'state', state, 'fence', g.fence)
end

-- It waits outside the turns of its key and owner, ahead of them all.
function go_first(g)
  index(QUEUE .. g.lane, g.created, g)
  list(FIRST .. g.lane, g.reserved and 0 or g.created, g.address)
  look_again(g, DUE, now + WATCH_MS / 2)
end

-- One that was `moved` through no choice of its owner goes first. Any other waits in its owner's
-- line, where by default one that has begun goes ahead of new work.
function enqueue(g, moved, rank)
  enter(g, 'queued')
  g.queued_at = now
  set(g, 'queued_at', now)
  note_contention(g.lane)
  if moved or g.reserved then return go_first(g) end
  index(QUEUE .. g.lane, g.created, g)
  local is_long = g.seq == 0 and get(g, 'min_context')
  join_line(g, is_long and LONG_RANK or rank or g.seq > 0 and RESUMED_RANK or g.rank)
  look_again(g, WAITS, g.unwatched == 'run' and g.deadline or now + WATCH_MS)
end

local function pause(g)
  enter(g, 'paused')
  call('HDEL', RECORD .. g.address, 'stranded') -- its grace begins anew
  tally(g.model, 'pauses', '')
  look_again(g, WAITS, g.unwatched == 'stop' and now or g.deadline)
  weigh(g.address)
end

-- A finished job's request is kept only for a route that left data with it, to go on from.
local function drop_unreadable(g, was_refused)
  call('HDEL', RECORD .. g.address, 'prompt_ids', 'hints', 'terms')
  -- Once it has started, its log has what it took over.
  if get(g, 'prompt_tokens') then call('HDEL', RECORD .. g.address, 'origin') end
  if was_refused or call('HEXISTS', RECORD .. g.address, ROUTE_DATA) == 0 then
    call('HDEL', RECORD .. g.address, 'request', 'head', 'request_bytes')
    drop_conversation(g.address)
  end
  local group = get(g, 'group')
  if group and call('HINCRBY', GROUP .. group, 'open', -1) <= 0 then
    for _, field in ipairs(call('HKEYS', GROUP .. group)) do
      if string.match(field, '^request') then call('HDEL', GROUP .. group, field) end
    end
    call('PEXPIRE', GROUP .. group, g.retention)
    weigh_group(group)
  end
end

function failure(code, message) return cjson.encode({ code = code, message = message }) end

-- `done` is made from the record alone, so a job can end without a worker.
local function emit_done(g, reason, error, usage)
  local tail, claimed, first_token = read_fields(RECORD .. g.address, 'tail', 'claimed',
    'first_token')
  local fields = { 'finish_reason', reason }
  local function add(name, value) fields[#fields + 1], fields[#fields + 2] = name, value end
  for name, value in pairs(cjson.decode('{' .. (tail or '"text":""') .. '}')) do add(name, value) end
  add('usage', {
    prompt_tokens = usage.prompt, cached_tokens = usage.cached, completion_tokens = g.tokens,
  })
  add('timings', {
    queue_ms = (claimed or now) - g.created, total_ms = now - g.created,
    first_token_ms = first_token and first_token - g.created or cjson.null,
  })
  if error then add('error', cjson.decode(error)) end
  emit(g, 'done', fields)
end

function finish(g, reason, error)
  local prompt_tokens, cached_tokens = read_fields(RECORD .. g.address, 'prompt_tokens',
    'cached_tokens')
  prompt_tokens, cached_tokens = tonumber(prompt_tokens) or 0, tonumber(cached_tokens) or 0
  local usage = { prompt = prompt_tokens, cached = cached_tokens, completion = g.tokens }
  emit_done(g, reason, error, usage)
  enter(g, 'done')
  set(g, 'seq', g.seq, 'finish_reason', reason)
  if error or not g.part then tally(g.model, 'finished', reason) end
  tally(g.model, 'tokens', 'prompt', prompt_tokens)
  tally(g.model, 'tokens', 'cached', cached_tokens)
  call('ZREM', DUE, g.address)
  call('ZREM', WAITS, g.address)
  call('DEL', STOP .. g.address, END_THINKING .. g.address)
  call('PEXPIRE', RECORD .. g.address, g.retention)
  call('PEXPIRE', LOG .. g.address, g.retention)
  if g.holder and member(g.holder) then
    call('HINCRBY', MEMBER .. g.holder, 'prompt_tokens', prompt_tokens)
    call('HINCRBY', MEMBER .. g.holder, 'cached_tokens', cached_tokens)
  end
  drop_unreadable(g, error and prompt_tokens == 0)
  list_as_done(g)
  count_usage(g, usage)
  queue_webhooks(g, reason, error, usage)
  weigh(g.address)
end

-- What was accepted grows, so it is held to the limits on bytes too. Returns whether it may go on.
function check_bytes(g)
  local key_limit, user_limit, subject = read_fields(RECORD .. g.address, 'key_bytes',
    'user_bytes', 'subject')
  local refused = bytes_refusal(g.address, 0, 0, CONTINUED, tonumber(key_limit),
    tonumber(user_limit), subject)
  if not refused then return true end
  local who, limit = string.match(refused[1], '(%a+)_(%a+)')
  finish(g, 'error', failure('rate_limited', string.format('this %s holds %.1f MB in Redis, %s', who,
    refused[2] / 1e6, limit == 'stored' and 'more than its stored_mb' or 'more than its share')))
end

-- Sweeps and heartbeats come several times a second. If none has, Redis was away, and a watch
-- that lapsed meanwhile says nothing about its viewers.
local SILENCE_MS = 800

local function in_watch_grace()
  local heard, grace_until = read_fields(SWEEP, 'heard', WATCH_GRACE)
  return now - (heard or now) > SILENCE_MS or now < (tonumber(grace_until) or 0)
end

function record_contact()
  if now - (call('HGET', SWEEP, 'heard') or now) > SILENCE_MS then
    call('HSET', SWEEP, WATCH_GRACE, now + WATCH_MS)
  end
  call('HSET', SWEEP, 'heard', now)
  call('PEXPIRE', SWEEP, MODEL_MEMORY_MS)
end

-- Ends or pauses a generation that should not go on. Returns whether it may.
function settle(g)
  if call('EXISTS', STOP .. g.address) == 1 then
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

-- A strike is a lost worker with no token since. Only a generation that was running isolated
-- is failed for it: its batch-mates lose the same workers through no fault of theirs.
function recover(g)
  trace_lost_attempt(g)
  local strikes = call('HINCRBY', RECORD .. g.address, 'strikes', 1)
  if strikes >= MAX_STRIKES and get(g, ISOLATED) == '1' then
    finish(g, 'error', failure('engine_error',
      strikes .. ' workers died on this request without producing a token'))
  elseif settle(g) then
    enqueue(g, true)
    tally(g.model, 'failovers', 'lease')
  end
end

function renew_watch(g)
  g.watched = now + WATCH_MS
  set(g, 'watched', digits(g.watched))
end
