-- One engine step for the whole batch: check the fence, append, publish, read the stop key.
-- Arguments: updates (each an Update of messages.py).
-- Answer: for each update 'running', 'paused', 'queued', 'lost' or the finish reason.
local EARLY_RESEND_MS = 100

local function count_tokens(g, tokens)
  if g.last_token then
    observe(g.model, 'between_tokens', math.max(0, now - g.last_token))
  else
    observe(g.model, 'first_token', now - g.created)
    set(g, 'first_token', now)
  end
  if tokens > 1 then observe(g.model, 'between_tokens', 0, tokens - 1) end
  g.tokens, g.last_token = g.tokens + tokens, now
  tally(g.model, 'tokens', 'completion', tokens)
end

local function apply(update)
  local g = load(update.address)
  if not g or g.fence ~= update.fence then return 'lost' end
  if update.after > g.seq then
    finish(g, 'error', failure('stream_lost', 'Redis lost the end of the log'))
    return 'error'
  end

  -- Behind the log's end, this is a retry of an update that was written.
  if update.after == g.seq then
    if update.draft then publish_draft(g, update.draft) end
    for _, event in ipairs(update.events) do emit(g, event) end
    if update.tokens > 0 then count_tokens(g, update.tokens) end
    if #update.events + #update.record > 0 then
      set(g, 'seq', digits(g.seq), 'completion_tokens', digits(g.tokens),
        'last_token', digits(g.last_token) or '', unpack(update.record))
    end
  end

  if update.finish then
    finish(g, update.finish, update.error)
  elseif settle(g) and update.release then
    -- The leaving worker's own pending pop may swallow the task, so it is resent early.
    enqueue(g, EARLY_RESEND_MS)
    tally(g.model, 'failovers', 'drain')
  end
  return g.state == 'done' and get(g, 'finish_reason') or g.state
end

-- A write that failed half way may have left the log ahead, and nothing could be added after it.
local function catch_up(address)
  local g, last = load(address), redis.call('XREVRANGE', LOG .. address, '+', '-', 'COUNT', 1)[1]
  if g and last then set(g, 'seq', string.match(last[1], '%d+')) end
end

-- Lua doesn't roll back, so one request's failure must not hide what the others wrote.
local outcomes = {}
for i, update in ipairs(args.updates) do
  local ok, outcome = pcall(apply, update)
  outcomes[i] = ok and outcome or 'lost'
  if not ok then
    pcall(catch_up, update.address)
    redis.log(redis.LOG_WARNING, 'tokenwire append: ' .. tostring(outcome.err or outcome))
  end
end
return outcomes
