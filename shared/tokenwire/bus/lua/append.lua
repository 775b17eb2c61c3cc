-- One engine step for the whole batch: check the fence, append, publish, read the stop key.
-- Answers each update with 'running', 'paused', 'queued', 'lost' or the finish reason.
local function apply(update)
  local g = load(update.address)
  if not g or g.fence ~= update.fence then return 'lost' end
  if update.after > g.seq then
    finish(g, 'error', failure('stream_lost', 'Redis lost the end of the log'))
    return 'error'
  end

  -- Behind the log's end, this is a retry of an update that was written.
  if update.after == g.seq then
    for _, event in ipairs(update.events) do emit(g, event) end
    if #update.record > 0 then set(g, unpack(update.record)) end
    if update.tokens > 0 then
      local total = redis.call('HINCRBY', RECORD .. g.address, 'completion_tokens', update.tokens)
      if total == update.tokens then set(g, 'first_token', now) end
    end
  end

  if update.finish then
    finish(g, update.finish, update.error)
  elseif settle(g) and update.release then
    -- The leaving worker's own pending pop may swallow the task, so it is resent early.
    enqueue(g, 100)
  end
  return g.state == 'done' and get(g, 'finish_reason') or g.state
end

-- Lua doesn't roll back, so one request's failure must not hide what the others wrote.
local outcomes = {}
for i, update in ipairs(args.updates) do
  local ok, outcome = pcall(apply, update)
  outcomes[i] = ok and outcome or 'lost'
  if not ok then
    redis.log(redis.LOG_WARNING, 'tokenwire append: ' .. tostring(outcome.err or outcome))
  end
end
return outcomes
