-- Renews the watch on generations, and queues again those that were paused.
-- Arguments: addresses; limits, for a new viewer, who is admitted like a new request.
-- Answer: {tasks, a {state, last seq, queue position} for each address}, or a refusal.
-- @include accounts/limits, lifecycle/record, lifecycle/transitions, placement/placement
-- @include placement/turns
local EXACT = 20 -- a position past this is rounded, or each start would be news to all that wait

local answers = {}
local function ask_once(...)
  local question = table.concat({ ... }, ' ')
  answers[question] = answers[question] or call(...)
  return answers[question]
end

-- How many go before it, if at each level all take turns with one generation each.
local function count_ahead(g, ahead)
  for _, tags in ipairs(levels(g.address)) do
    local tag, above = unpack(tags)
    local turns = of(TURNS, above, g.lane)
    local all = ask_once('ZCARD', above == '' and QUEUE .. g.lane or of(LINE, above, g.lane))
    local others = all - ask_once('ZCARD', of(LINE, tag, g.lane))
    local by_turns = ahead * ask_once('ZCARD', turns) + (ask_once('ZRANK', turns, tag) or 0)
    if above == '' then by_turns = by_turns + ask_once('ZCOUNT', FIRST .. g.lane, 1, BAND) end
    ahead = math.min(by_turns, ahead + others)
  end
  return ahead
end

local function position_of(g)
  local ahead = call('ZRANK', of(LINE, owner_of(g.address), g.lane), g.address)
  if ahead then
    -- While it is watched, the sweep has nothing to look at.
    if g.unwatched ~= 'run' then look_again(g, WAITS, g.watched + WATCH_MS / 2) end
    ahead = count_ahead(g, ahead)
  else
    ahead = call('ZRANK', FIRST .. g.lane, g.address)
  end
  if not ahead then return 0 end
  local step = ahead < EXACT and 1 or 10 ^ math.floor(math.log10(ahead))
  return math.ceil((ahead + 1) / step) * step
end

local reports = {}
for i, address in ipairs(args.addresses) do
  local seq = not args.limits and running_seq(address) -- the common case, kept cheap
  local g = not seq and load(address)
  if seq then
    renew_watch({ address = address })
    reports[i] = { 'running', seq, 0 }
  elseif not g then
    reports[i] = { 'missing', -1, 0 }
  else
    local refused = g.state == 'paused' and args.limits
      and capacity_refusal(address, g.lane, 1)
    if refused then return refused end
    if args.limits then call('HDEL', RECORD .. address, 'call') end
    if g.state ~= 'done' then renew_watch(g) end
    if g.state == 'paused' then
      enqueue(g)
      place(g.lane)
    end
    reports[i] = { g.state, g.seq, g.state == 'queued' and position_of(g) or 0 }
  end
end
return { tasks, reports }
