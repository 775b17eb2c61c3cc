-- Whose turn it is. A model's slots are shared between keys, and a key's between its owners (its
-- end users, and itself). At both levels the next is whoever has been served the fewest tokens.
-- A `tag` names a key or an owner, and '' the whole model.
local BAND = 1e13 -- a score is a rank times this, plus a time or a count
local PROMPT_COST = 1 / 8 -- a prompt's token is computed far faster than a reply's
local ADVANCE = 16 -- what a slot counts for before it has made tokens, or one key would get all
local HEAD_START = 64 -- what a step of priority is worth between a key's owners
local IDLE_MS = '60000' -- how long the count of one with nothing open is remembered

local function of(prefix, tag, model) return prefix .. tag .. ':' .. model end

local function list(key, score, name)
  if call('ZADD', key, score, name) == 1 then call('PEXPIRE', key, LONGEST_MS) end
end

local function first_of(key) return call('ZRANGE', key, '0', '0')[1] end

-- An address's two levels, each as {tag, the tag above it}.
local function levels(address)
  return { { owner_of(address), key_tag(address) }, { key_tag(address), '' } }
end

local function share(model, tag)
  local served, weight = read_fields(of(SHARE, tag, model), 'served', 'weight')
  return {
    served = tonumber(served) or 0, weight = tonumber(weight) or 1,
    held = call('ZCARD', of(HOLDS, tag, model)),
  }
end

local function next_of_key(model, key)
  local owner = first_of(of(TURNS, key, model))
  return owner and first_of(of(LINE, owner, model))
end

-- Sorts an address's owner and key in again, after a change to what they hold, await or got.
local function reorder(model, address)
  for level, tags in ipairs(levels(address)) do
    local tag, above = unpack(tags)
    local own, head = share(model, tag), nil
    if level == 1 then head = first_of(of(LINE, tag, model)) else head = next_of_key(model, tag) end
    if head then
      local rank, class = read_fields(RECORD .. head, 'rank', 'class')
      local turn = (class or NORMAL_RANK) * BAND + own.served + own.held * ADVANCE / own.weight
      if level == 1 then turn = turn + (rank or NORMAL_RANK) * HEAD_START end
      list(of(TURNS, above, model), turn, tag)
    else
      call('ZREM', of(TURNS, above, model), tag)
    end
    if own.held > 0 then
      list(of(HOLDERS, above, model), own.held / own.weight, tag)
    else
      call('ZREM', of(HOLDERS, above, model), tag)
    end
    call('PEXPIRE', of(SHARE, tag, model), (head or own.held > 0) and LONGEST_MS or IDLE_MS)
  end
end

local function served_to(model, tag)
  return tonumber(call('HGET', of(SHARE, tag, model), 'served')) or 0
end

local function set_served(model, tag, above, served)
  call('HSET', of(SHARE, tag, model), 'served', served)
  if served > (tonumber(call('HGET', of(SHARE, above, model), 'most')) or 0) then
    call('HSET', of(SHARE, above, model), 'most', served)
    call('PEXPIRE', of(SHARE, above, model), LONGEST_MS)
  end
end

-- Idle time is not saved up: a newcomer starts just behind the first of those that wait, and
-- behind earlier newcomers. If none waits, it starts level with whoever was served most.
local function lift(model, tag, above, class)
  local turns, latest_field = of(TURNS, above, model), 'latest ' .. class
  if call('ZSCORE', turns, tag) then return end
  local most, latest = read_fields(of(SHARE, above, model), 'most', latest_field)
  local rival = call('ZRANGE', turns, class * BAND, '(' .. digits((class + 1) * BAND),
    'BYSCORE', 'LIMIT', 0, 1)[1]
  local floor = tonumber(most) or 0
  if rival then floor = math.max(served_to(model, rival), tonumber(latest) or 0) + 1 end
  call('HSET', of(SHARE, above, model), latest_field, floor)
  set_served(model, tag, above, math.max(floor, served_to(model, tag)))
end

local function join_line(g, rank)
  -- With its microseconds, or those that came in one millisecond would go by their ids.
  local micro = g.created == now and clock[2] % 1000 or 0
  local place = string.format('%d.%03d', rank * BAND + g.created, micro)
  for _, tags in ipairs(levels(g.address)) do
    lift(g.model, tags[1], tags[2], g.class)
    list(of(LINE, tags[1], g.model), place, g.address)
  end
  call('HSET', of(SHARE, key_tag(g.address), g.model), 'weight', g.weight)
  call('PEXPIRE', of(SHARE, '', g.model), LONGEST_MS)
  reorder(g.model, g.address)
end

-- These take no `g`, since they also clear away what a lost record has left.
local function leave_queue(model, address)
  call('ZREM', QUEUE .. model, address)
  call('ZREM', FIRST .. model, address)
  for _, tags in ipairs(levels(address)) do
    call('ZREM', of(LINE, tags[1], model), address)
  end
  reorder(model, address)
end

local function leave_share(model, address)
  for _, tags in ipairs(levels(address)) do
    call('ZREM', of(HOLDS, tags[1], model), address)
  end
  reorder(model, address)
end

-- From the queue to a slot.
local function use_share(g)
  for _, tags in ipairs(levels(g.address)) do
    list(of(HOLDS, tags[1], g.model), digits(now), g.address)
  end
  leave_queue(g.model, g.address)
end

local function is_contended(model) return call('EXISTS', QUEUE .. model) == 1 end

-- To be called before a generation joins the queue.
local function note_contention(model)
  if is_contended(model) then return end
  call('HSET', of(SHARE, '', model), 'contended_at', now)
  call('PEXPIRE', of(SHARE, '', model), LONGEST_MS)
end

-- The part of the time since `from` in which somebody has been waiting.
local function contended_part(model, from)
  if not is_contended(model) then return 0 end
  local since = tonumber(call('HGET', of(SHARE, '', model), 'contended_at')) or from
  return since <= from and 1 or math.max(0, now - since) / math.max(1, now - from)
end

-- Counts what a generation was served since the last time. What it got while nobody waited is
-- free, or a newcomer would be owed all of that. The caller reorders.
local function charge(g)
  local prompt, cached, charged, charged_at, claimed_at = read_fields(RECORD .. g.address,
    'prompt_tokens', 'cached_tokens', 'charged', 'charged_at', 'claimed_at')
  local total = math.max(1, g.tokens + ((prompt or 0) - (cached or 0)) * PROMPT_COST)
  if total <= (tonumber(charged) or 0) then return end
  set(g, 'charged', total, 'charged_at', now)
  local cost = (total - (charged or 0))
    * contended_part(g.model, math.max(charged_at or 0, claimed_at or 0))
  for _, tags in ipairs(cost > 0 and levels(g.address) or {}) do
    local served, weight = read_fields(of(SHARE, tags[1], g.model), 'served', 'weight')
    set_served(g.model, tags[1], tags[2], (served or 0) + cost / (weight or 1))
  end
end

-- Whether `count` more would leave a key within its even share of a queue of `most`.
local function within_queue_share(model, address, count, most)
  local own = call('ZCARD', of(LINE, key_tag(address), model))
  local keys = call('ZCARD', of(TURNS, '', model)) + (own == 0 and 1 or 0)
  return keys > 1 and own + count <= math.ceil(most / keys)
end
