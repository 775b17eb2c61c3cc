-- Events as viewers get them. Events and requests pass through the scripts as strings:
-- cjson would round 64-bit seeds and turn [] into {}.

-- The time in the entry id tells an event from one written in its place after Redis lost data.
local STAMP = '-' .. digits(now)

-- The caller stores the new seq.
local function emit(g, event)
  local entry = digits(g.seq + 1) .. STAMP
  redis.call('XADD', LOG .. g.address, entry, 'event', event)
  g.seq = g.seq + 1
  redis.call('PUBLISH', CHANNEL .. g.address, entry .. ' ' .. event)
end

-- A draft goes out under the seq that it follows, so a viewer can tell when it is stale.
local function publish_draft(g, draft)
  redis.call('PUBLISH', CHANNEL .. g.address, g.seq .. '-0 ' .. draft)
end

local function failure(code, message)
  return string.format('{"code":"%s","message":"%s"}', code, message)
end

-- `done` is made from the record alone, so a generation can end without a worker.
local function done_event(g, reason, error, prompt_tokens, cached_tokens)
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
