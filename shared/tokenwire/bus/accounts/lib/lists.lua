-- The lists of an owner's generations: all of them, the open ones, and each chat's.
-- They share one sorted set, in which an entry is "<list> <microsecond of acceptance>-<id>".
-- @include lifecycle/record
local PRUNED_AT_ONCE = 32

function chat_list(chat) return redis.sha1hex(chat) end

local function list_keys(g) return LIST .. owner_of(g.address), EXPIRY .. owner_of(g.address) end

-- Its entry among the open ones, and its others. None if it isn't listed.
local function list_entries(g)
  local place, chat = read_fields(RECORD .. g.address, 'listed', 'chat')
  if not place then return nil end
  return 'open ' .. place, { 'all ' .. place, chat and chat_list(chat) .. ' ' .. place or nil }
end

local function remove_entries(g, ...)
  local list, expiry = list_keys(g)
  call('ZREM', list, ...)
  call('ZREM', expiry, ...)
end

-- The lists last exactly as long as the last record in them.
local function expire_lists(g)
  local list, expiry = list_keys(g)
  local last = call('ZRANGE', expiry, -1, -1, 'WITHSCORES')[2]
  if not last then return end
  call('PEXPIREAT', list, last)
  call('PEXPIREAT', expiry, last)
end

local function add_entries(g, expires, ...)
  local list, expiry = list_keys(g)
  for _, entry in ipairs({ ... }) do
    call('ZADD', list, 0, entry)
    call('ZADD', expiry, expires, entry)
  end
  expire_lists(g)
end

function enlist(g)
  if g.job ~= 'generate' then return end
  local _, expiry = list_keys(g)
  local expired = call('ZRANGE', expiry, 0, now, 'BYSCORE', 'LIMIT', 0, PRUNED_AT_ONCE)
  if #expired > 0 then remove_entries(g, unpack(expired)) end
  set(g, 'listed', string.format('%d%06d-%s', clock[1], clock[2], id_of(g.address)))
  local open, others = list_entries(g)
  add_entries(g, g.deadline + g.retention, open, unpack(others))
end

function delist(g)
  local open, others = list_entries(g)
  if not open then return end
  remove_entries(g, open, unpack(others))
  expire_lists(g)
end

function list_as_done(g)
  local open, others = list_entries(g)
  if not open then return end
  if get(g, 'unstored') then return delist(g) end
  remove_entries(g, open)
  add_entries(g, now + g.retention, unpack(others))
end
