-- The messages that an owner's stored conversations have in common are kept once. A *segment* is
-- some messages as JSON, named by a hash of the conversation up to their end. In the owner's hash,
-- "<segment> before" names the one that it follows, "<segment> uses" counts the segments and the
-- generations that follow it, and an address names its generation's last segment.
-- @include accounts/bytes, lifecycle/images
local SEGMENT_BYTES = 300 -- beside its text

local function segments_of(address) return SEGMENTS .. owner_of(address) end
local function segments_item(address) return owner_of(address) .. '. segments' end

-- Of `cuts` ({name, the length of the text up to there} each, the longest first), the first that
-- is stored.
function stored_cut(address, cuts)
  for _, cut in ipairs(cuts) do
    if call('HEXISTS', segments_of(address), cut[1]) == 1 then return cut[1], cut[2] end
  end
  return nil, 0
end

function add_conversation(address, cuts, text)
  local segments, last = segments_of(address), cuts[1][1]
  if call('EXISTS', segments) == 0 then free(segments_item(address)) end
  local before, length = stored_cut(address, cuts)
  if before ~= last then
    call('HSET', segments, last, string.sub(text, length + 1), last .. ' before', before or '')
    if before then call('HINCRBY', segments, before .. ' uses', 1) end
    add_bytes(segments_item(address), #text - length + SEGMENT_BYTES)
  end
  call('HINCRBY', segments, last .. ' uses', 1)
  call('HSET', segments, address, last)
end

local function keep_conversation(address, time)
  if call('HEXISTS', segments_of(address), address) == 0 then return end
  keep(segments_of(address), time)
  free_at(segments_item(address), call('PEXPIRETIME', segments_of(address)))
end

function drop_conversation(address)
  local segments = segments_of(address)
  local name = call('HGET', segments, address)
  if not name then return end
  call('HDEL', segments, address)
  local bytes = 0
  while name and name ~= '' and call('HINCRBY', segments, name .. ' uses', -1) <= 0 do
    local before = call('HGET', segments, name .. ' before')
    bytes = bytes + call('HSTRLEN', segments, name) + SEGMENT_BYTES
    call('HDEL', segments, name, name .. ' uses', name .. ' before')
    name = before
  end
  add_bytes(segments_item(address), -bytes)
end

-- A generation's request, if it still has one. A `head` is a request that ends in the messages
-- that come before its conversation.
function read_request(address)
  local request, head = read_fields(RECORD .. address, 'request', 'head')
  local name = head and call('HGET', segments_of(address), address)
  if not name then return request end
  local backwards, parts = {}, { string.sub(head, 1, -3) }
  while name ~= '' do
    backwards[#backwards + 1], name = read_fields(segments_of(address), name, name .. ' before')
  end
  if string.sub(head, -3) ~= '[]}' then parts[2] = ',' end
  for i = #backwards, 1, -1 do parts[#parts + 1] = backwards[i] end
  parts[#parts + 1] = ']}'
  return table.concat(parts)
end

-- To be called when a generation has grown, shrunk or gone, or its expiry has changed.
function weigh(address)
  local expires = weigh_keys(address, INDEX_BYTES, RECORD .. address, LOG .. address)
  if not expires then return drop_conversation(address) end
  keep_conversation(address, expires)
  keep_images(address, expires)
end

function weigh_group(address) weigh_keys(address .. ' group', 0, GROUP .. address) end
