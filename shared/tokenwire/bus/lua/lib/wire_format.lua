-- Events as viewers get them. Events and requests pass through the scripts as strings:
-- cjson would round 64-bit seeds and turn [] into {}.

-- The message is published, and stored from `from` on: see `wire_form` in log.py.
local function add_entry(log, address, id, message, from)
  redis.call('XADD', log, id, 'event', string.sub(message, from))
  redis.call('PUBLISH', CHANNEL .. address, message)
end

local function last_entry_id(g)
  local last = call('XREVRANGE', LOG .. g.address, '+', '-', 'COUNT', 1)[1]
  return last and last[1]
end

-- An event of the scripts' own, under the stamp before it. The caller stores the new seq.
local function emit(g, event)
  local stamp = g.seq >= 0 and string.match(last_entry_id(g) or '', '%-(%d+)') or digits(now)
  local id = digits(g.seq + 1) .. '-' .. stamp
  add_entry(LOG .. g.address, g.address, id, id .. ' ' .. event, #id + 2)
  g.seq = g.seq + 1
end

-- A worker's entries, in their wire form, and its fields for the record.
local function write(g, entries, tokens, fields)
  for _, entry in ipairs(entries) do add_entry(LOG .. g.address, g.address, unpack(entry)) end
  g.seq, g.tokens = g.seq + #entries, g.tokens + tokens
  if tokens > 0 then g.last_token = now end
  if #entries + #fields > 0 then
    set(g, 'seq', digits(g.seq), 'completion_tokens', digits(g.tokens),
      'last_token', digits(g.last_token) or '', unpack(fields))
  end
end

local function outcome_of(g) return g.state == 'done' and get(g, 'finish_reason') or g.state end

-- A draft goes out under the seq that it follows, so a viewer can tell when it is stale.
local function publish_draft(g, draft)
  call('PUBLISH', CHANNEL .. g.address, g.seq .. '-0 ' .. draft)
end

local function failure(code, message)
  return string.format('{"code":"%s","message":"%s"}', code, message)
end

-- `done` is made from the record alone, so a generation can end without a worker.
local function done_event(g, reason, error, prompt_tokens, cached_tokens)
  -- The length of a log that has been trimmed is less than its last seq.
  g.seq = math.max(g.seq, tonumber(string.match(last_entry_id(g) or '0', '%d+')))
  local tail, claimed, first_token = read_fields(RECORD .. g.address, 'tail', 'claimed',
    'first_token')
  local queue_ms = (claimed or now) - g.created
  local first_token_ms = first_token and tostring(first_token - g.created) or 'null'
  return string.format(
    '{"type":"done","id":"%s","seq":%d,"finish_reason":"%s",%s,' ..
    '"usage":{"prompt_tokens":%d,"cached_tokens":%d,"completion_tokens":%d},' ..
    '"timings":{"queue_ms":%d,"first_token_ms":%s,"total_ms":%d}%s}',
    id_of(g), g.seq + 1, reason, tail or '"text":""', prompt_tokens, cached_tokens, g.tokens,
    queue_ms, first_token_ms, now - g.created, error and ',"error":' .. error or '')
end
