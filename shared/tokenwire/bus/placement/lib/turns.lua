-- Whose turn it is. A lane's slots are shared between keys, and a key's between its owners (its
-- end users, and itself). At both levels the next is whoever has been served the fewest tokens.
-- A `tag` names a key or an owner, and '' the whole lane.
-- @include lifecycle/record
BAND = 1e13 -- a score is a rank times this, plus a time or a count
local PROMPT_COST = 1 / 8 -- a prompt's token is computed far faster than a reply's
local ADVANCE = 16 -- what a slot counts for before it has made tokens, or one key would get all
local HEAD_START = 64 -- what a step of priority is worth between a key's owners
local IDLE_MS = '60000' -- how long the count of one with nothing open is remembered

function of(prefix, tag, lane) return prefix .. tag .. ':' .. lane end

function list(key, score, name)
  if call('ZADD', key, score, name) == 1 then call('PEXPIRE', key, LONGEST_MS) end
end

-- An address's two levels, each as {tag, the tag above it}.
function levels(address)
  return { { owner_of(address), key_tag(address) }, { key_tag(address), '' } }
end

function share(lane, tag)
  local served, weight = read_fields(of(SHARE, tag, lane), 'served', 'weight')
  return {
    served = tonumber(served) or 0, weight = tonumber(weight) or 1,
    held = call('ZCARD', of(HOLDS, tag, lane)),
  }
end

local function next_of_key(lane, key)
  local owner = first_of(of(TURNS, key, lane))
  return owner and first_of(of(LINE, owner, lane))
end

-- Sorts an address's owner and key in again, after a change to what they hold, await or got.
function reorder(lane, address)
  for level, tags in ipairs(levels(address)) do
    local tag, above = unpack(tags)
    local own, head = share(lane, tag), nil
    if level == 1 then head = first_of(of(LINE, tag, lane)) else head = next_of_key(lane, tag) end
    if head then
      local rank, class = read_fields(RECORD .. head, 'rank', 'class')
      local turn = (class or NORMAL_RANK) * BAND + own.served + own.held * ADVANCE / own.weight
      if level == 1 then turn = turn + (rank or NORMAL_RANK) * HEAD_START end
      list(of(TURNS, above, lane), turn, tag)
    else
      call('ZREM', of(TURNS, above, lane), tag)
    end
    if own.held > 0 then
      list(of(HOLDERS, above, lane), own.held / own.weight, tag)
    else
      call('ZREM', of(HOLDERS, above, lane), tag)
    end
    call('PEXPIRE', of(SHARE, tag, lane), (head or own.held > 0) and LONGEST_MS or IDLE_MS)
  end
end

local function served_to(lane, tag)
  return tonumber(call('HGET', of(SHARE, tag, lane), 'served')) or 0
end

local function set_served(lane, tag, above, served)
  call('HSET', of(SHARE, tag, lane), 'served', served)
  if served > (tonumber(call('HGET', of(SHARE, above, lane), 'most')) or 0) then
    call('HSET', of(SHARE, above, lane), 'most', served)
    call('PEXPIRE', of(SHARE, above, lane), LONGEST_MS)
  end
end

-- Idle time is not saved up: a newcomer starts just behind the first of those that wait, and
-- behind earlier newcomers. If none waits, it starts level with whoever was served most.
local function lift(lane, tag, above, class)
  local turns, latest_field = of(TURNS, above, lane), 'latest ' .. class
  if call('ZSCORE', turns, tag) then return end
  local most, latest = read_fields(of(SHARE, above, lane), 'most', latest_field)
  local rival = call('ZRANGE', turns, class * BAND, '(' .. digits((class + 1) * BAND),
    'BYSCORE', 'LIMIT', 0, 1)[1]
  local floor = tonumber(most) or 0
  if rival then floor = math.max(served_to(lane, rival), tonumber(latest) or 0) + 1 end
  call('HSET', of(SHARE, above, lane), latest_field, floor)
  set_served(lane, tag, above, math.max(floor, served_to(lane, tag)))
end

function join_line(g, rank)
  -- With its microseconds, or those that came in one millisecond would go by their ids.
  local micro = g.created == now and clock[2] % 1000 or 0
  local place = string.format('%d.%03d', rank * BAND + g.created, micro)
  for _, tags in ipairs(levels(g.address)) do
    lift(g.lane, tags[1], tags[2], g.class)
    list(of(LINE, tags[1], g.lane), place, g.address)
  end
  call('HSET', of(SHARE, key_tag(g.address), g.lane), 'weight', g.weight)
  call('PEXPIRE', of(SHARE, '', g.lane), LONGEST_MS)
  reorder(g.lane, g.address)
end

-- These take no `g`, since they also clear away what a lost record has left.
function leave_queue(lane, address)
  call('ZREM', QUEUE .. lane, address)
  call('ZREM', FIRST .. lane, address)
  for _, tags in ipairs(levels(address)) do
    call('ZREM', of(LINE, tags[1], lane), address)
  end
  reorder(lane, address)
end

function leave_share(lane, address)
  for _, tags in ipairs(levels(address)) do
    call('ZREM', of(HOLDS, tags[1], lane), address)
  end
  reorder(lane, address)
end

-- From the queue to a slot.
function use_share(g)
  for _, tags in ipairs(levels(g.address)) do
    list(of(HOLDS, tags[1], g.lane), digits(now), g.address)
  end
  leave_queue(g.lane, g.address)
end

function is_contended(lane) return call('EXISTS', QUEUE .. lane) == 1 end

-- To be called before a generation joins the queue.
function note_contention(lane)
  call('HDEL', of(SHARE, '', lane), 'search_at') -- see preemption.lua
  if is_contended(lane) then return end
  call('HSET', of(SHARE, '', lane), 'contended_at', now)
  call('PEXPIRE', of(SHARE, '', lane), LONGEST_MS)
end

-- The part of the time since `from` in which somebody has been waiting.
local function contended_part(lane, from)
  if not is_contended(lane) then return 0 end
  local since = tonumber(call('HGET', of(SHARE, '', lane), 'contended_at')) or from
  return since <= from and 1 or math.max(0, now - since) / math.max(1, now - from)
end

-- Counts what a generation was served since the last time. What it got while nobody waited is
-- free, or a newcomer would be owed all of that. The caller reorders.
function charge(g)
  local prompt, cached, charged, charged_at, claimed_at = read_fields(RECORD .. g.address,
    'prompt_tokens', 'cached_tokens', 'charged', 'charged_at', 'claimed_at')
  local total = math.max(1, g.tokens + ((prompt or 0) - (cached or 0)) * PROMPT_COST)
  if total <= (tonumber(charged) or 0) then return end
  set(g, 'charged', total, 'charged_at', now)
  local cost = (total - (charged or 0))
    * contended_part(g.lane, math.max(charged_at or 0, claimed_at or 0))
  for _, tags in ipairs(cost > 0 and levels(g.address) or {}) do
    local served, weight = read_fields(of(SHARE, tags[1], g.lane), 'served', 'weight')
    set_served(g.lane, tags[1], tags[2], (served or 0) + cost / (weight or 1))
  end
end

-- Whether `count` more would leave a key within its even share of a queue of `most`.
function within_queue_share(lane, address, count, most)
  local own = call('ZCARD', of(LINE, key_tag(address), lane))
  local keys = call('ZCARD', of(TURNS, '', lane)) + (own == 0 and 1 or 0)
  return keys > 1 and own + count <= math.ceil(most / keys)
end
