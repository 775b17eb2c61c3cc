-- One engine step for the whole batch: check the fence, append, publish, read the stop key.
-- Arguments: updates (each an Update of messages.py, with entries.py's `wire_form` for events, and
--   `first` until the claim has written a token, and `grown` if its bytes are to be counted
--   again); rows, for the short path (in one flat list:
--   address, fence, the log's length, and a token's wire form less its type, with false for none); tails (by
--   address, for the rows whose held-back text has changed); gaps ({ms, how many} between tokens).
-- Answer: {position, outcome} for each update and then each row that is not 'running'. An outcome
--   is 'end thinking' (for one that runs), 'paused', 'queued', 'lost', the finish reason, 'short <the log's last entry id>' or
--   'failed: <why>'.
-- @include accounts/metrics, lifecycle/conversations, lifecycle/record, lifecycle/transitions
-- @include log/entries
local ROW = 6
local ROWS_PER_READ = 1000 -- Lua can unpack only so many
local rows, tails = args.rows, args.tails
local written, writer = 0, nil -- tokens, and the address of one that got some

-- Only the record knows how long a claim's first token was waited for.
local function time_first_token(g)
  if g.last_token then
    observe(g.model, 'between_tokens', math.max(0, now - g.last_token))
  else
    observe(g.model, 'first_token', now - g.created)
    set(g, 'first_token', now)
  end
end

local function long_path(update)
  local g = load(update.address)
  if not g or g.state == 'done' then return 'lost' end
  local length = call('XLEN', LOG .. g.address)
  if length <= update.after then return 'short ' .. (last_entry_id(g) or '') end
  if g.fence ~= update.fence then return 'lost' end

  -- Behind the log's end, this is a retry of an update that was written.
  if length == update.after + 1 then
    -- A draft goes out under the seq that it follows, so a viewer can tell when it is stale.
    if update.draft then
      call('PUBLISH', CHANNEL .. g.address, g.seq .. '-0 draft ' .. update.draft)
    end
    if update.tokens > 0 then
      if update.first then time_first_token(g) end
      written, writer = written + update.tokens, g.address
    end
    write(g, update.events, update.tokens, update.record)
  end

  if update.finish then
    finish(g, update.finish, update.error)
  elseif settle(g) and update.release then
    -- One whose prompt was too long for its worker has no claim to go first.
    local is_moved = g.seq > 0 or not get(g, 'min_context')
    enqueue(g, is_moved)
    if is_moved then tally(g.model, 'failovers', 'drain') end
  elseif g.state == 'running' and update.grown then
    weigh(g.address)
    check_bytes(g)
  end
  if g.state ~= 'running' then return outcome_of(g) end
  open_gate(g)
  return call('EXISTS', END_THINKING .. g.address) == 1 and 'end thinking' or 'running'
end

-- The log's length tells a retry, and a tail that Redis has lost, from the next token.
local function short_path(at, gate, is_stopped, ends_thinking)
  local address, fence, length, id = rows[at], rows[at + 1], rows[at + 2], rows[at + 3]
  local log, tail = LOG .. address, tails[address]
  if not is_stopped and (gate == fence or reopen_gate(address, fence))
    and redis.call('XLEN', log) == length then
    if id then
      add_entry(log, address, id, 'token', rows[at + 4], rows[at + 5])
      written, writer = written + 1, address
      if not gate then call('HSET', RECORD .. address, 'last_token', digits(now)) end
    end
    if tail then call('HSET', RECORD .. address, 'tail', tail) end
    return ends_thinking and 'end thinking' or 'running'
  end
  local events = id and { { id, 'token', rows[at + 4], rows[at + 5] } } or {}
  return long_path({
    address = address, fence = fence, after = length - 1, events = events, tokens = #events,
    record = tail and { 'tail', tail } or {},
  })
end

-- Lua doesn't roll back, so one request's failure must not hide what the others wrote.
local outcomes, position = {}, 0
local function answer(ok, outcome)
  position = position + 1
  if not ok then outcome = 'failed: ' .. tostring(outcome.err or outcome) end
  if outcome ~= 'running' then table.insert(outcomes, { position, outcome }) end
end

for _, update in ipairs(args.updates) do answer(pcall(long_path, update)) end

for first = 1, #rows, ROW * ROWS_PER_READ do
  local names, count = {}, 0
  for at = first, math.min(#rows, first + ROW * ROWS_PER_READ - 1), ROW do
    local address = rows[at]
    names[count + 1], names[count + 2] = GATE .. address, STOP .. address
    names[count + 3], count = END_THINKING .. address, count + 3
  end
  local values = redis.call('MGET', unpack(names))
  for row = 0, count / 3 - 1 do
    answer(pcall(short_path, first + row * ROW, unpack(values, 3 * row + 1, 3 * row + 3)))
  end
end

-- A worker serves one model.
local model = writer and call('HGET', RECORD .. writer, 'model')
if model then
  tally(model, 'tokens', 'completion', written)
  for _, gap in ipairs(args.gaps) do observe(model, 'between_tokens', gap[1], gap[2]) end
end
return outcomes
