-- The bytes that each key and each owner holds in Redis. An *item* is something that is stored
-- and expires as one. Its name begins with its owner's tag and a dot.
INDEX_BYTES = 5000 -- a generation's entries in shared keys, and its log's spare room
local SPARED_BYTES = 1000000 -- so little is never what fills Redis
ADMITTED = 2 -- how many times what is free a key may hold, for new work
CONTINUED = 4 -- and for work that has been accepted
local COPIES = 2.5 -- of a request, in Redis's buffers while it is stored

local function bytes_of(name) return tonumber(call('HGET', BYTES, name)) or 0 end

function add_bytes(item, bytes)
  if bytes == 0 then return end
  for _, name in ipairs({ item, owner_of(item), key_tag(item), '' }) do
    if call('HINCRBY', BYTES, name, bytes) <= 0 then call('HDEL', BYTES, name) end
  end
end

function free_at(item, time)
  call('ZADD', ITEMS, time, item)
  keep(ITEMS, time)
  keep(BYTES, time)
end

function free(item)
  add_bytes(item, -bytes_of(item))
  call('ZREM', ITEMS, item)
end

-- Counts an item that is these Redis keys, and expires with the first.
function weigh_keys(item, bytes, ...)
  local expires = call('PEXPIRETIME', (...))
  if expires < 0 then return free(item) end
  for _, key in ipairs({ ... }) do
    bytes = bytes + (call('MEMORY', 'USAGE', key, 'SAMPLES', '0') or 0)
  end
  add_bytes(item, bytes - bytes_of(item))
  free_at(item, expires)
  return expires
end

-- For what a key adds to shared structures, and none of its users can delete.
function add_overhead(address, what, bytes, expires)
  local item = key_tag(address) .. '-.' .. what
  add_bytes(item, bytes)
  free_at(item, expires)
end

-- Notes how much of `maxmemory` is there for items. An ACL may forbid asking.
function measure_capacity()
  local info = redis.pcall('INFO', 'memory')
  local function field(name) return tonumber(string.match(info, '\n' .. name .. ':(%d+)')) or 0 end
  if type(info) ~= 'string' or field('maxmemory') == 0 then
    return call('HDEL', SWEEP, 'capacity')
  end
  local used = field('used_memory') - field('mem_not_counted_for_evict')
  call('HSET', SWEEP, 'capacity', field('maxmemory') - used + bytes_of(''))
end

-- Refuses, with the bytes held, if an address's key or user has no room for `more`, which takes
-- `sent` bytes to send. A key may hold `times` what is still free, and a user `times` what its key
-- may still add. So the biggest holders are refused first, and some room is always left. A switch
-- shares its buffer that way: the dynamic threshold of Choudhury and Hahne.
function bytes_refusal(address, more, sent, times, key_limit, user_limit, is_user)
  local capacity = tonumber(call('HGET', SWEEP, 'capacity'))
  if not (capacity or key_limit or user_limit) then return nil end
  local all, key, user = read_fields(BYTES, '', key_tag(address), owner_of(address))
  all, key, user = tonumber(all) or 0, tonumber(key) or 0, tonumber(user) or 0
  if key_limit and key + more > key_limit then return { 'key_stored', key } end
  if user_limit and user + more > user_limit then return { 'user_stored', user } end
  if not capacity then return nil end
  local left = capacity - all - more - COPIES * sent
  local room = (times * left - key - more) / (times + 1)
  -- One that holds little may use the room that is left for it, also for a large request.
  if left > 0 and capacity - all - more > capacity / 8 then
    room = math.max(room, capacity / 8 - key - more)
  end
  if room < 0 and key + more > SPARED_BYTES then return { 'key_memory', key } end
  if is_user and user + more > math.max(times * room, SPARED_BYTES) then
    return { 'user_memory', user }
  end
end
