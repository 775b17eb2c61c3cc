-- The spans that no worker will write, which a gateway exports.
-- @include lifecycle/record

-- `turn` is a Turn of spans.py.
local function queue_spans(g, turn, outcome)
  turn.traceparent, turn.id = get(g, 'traceparent'), id_of(g.address)
  turn.model, turn.ended = g.model, now
  local spans = { turn = turn, attributes = get(g, 'traced'), outcome = outcome }
  call('RPUSH', SPANS, cjson.encode(spans))
  call('LTRIM', SPANS, -10000, -1)
  call('PEXPIRE', SPANS, 600000)
end

-- For a claim that ends without its worker: it is gone, or else `outcome` says why.
function trace_lost_attempt(g, outcome)
  local traced, number, worker, waited, began = read_fields(RECORD .. g.address, 'traced',
    'attempts', 'worker', 'waited', 'claimed_at')
  if not traced then return end
  queue_spans(g, {
    number = tonumber(number), worker = worker, waited = tonumber(waited), began = tonumber(began),
  }, outcome or 'lost')
end

function trace_unserved_wait(g)
  local traced, attempts, queued_at = read_fields(RECORD .. g.address, 'traced', 'attempts',
    'queued_at')
  if not traced then return end
  queue_spans(g, { number = (attempts or 0) + 1, waited = now - (queued_at or now), began = now })
end
