-- Whose a generation is, and what it leaves behind: usage, and webhooks and spans to send.
local DAY_MS = 24 * 3600 * 1000
local LAST_TRY_MS = 60000 -- what a webhook's last try may take
local ACCOUNT_FIELDS = {
  'key', 'subject', 'usage_days', 'webhook', 'webhook_ms', 'request_id', 'traceparent', 'traced',
  'key_bytes', 'user_bytes',
}
local ROW_BYTES = 300 -- what a row of usage takes, beside its two copies of its name

local function today() return math.floor(now / DAY_MS) end

-- `account` is an Account of account.py.
local function open_account(g, account)
  local fields = {}
  for _, name in ipairs(ACCOUNT_FIELDS) do
    if account and account[name] then
      table.insert(fields, name)
      table.insert(fields, account[name])
    end
  end
  if #fields > 0 then set(g, unpack(fields)) end
end

-- Leaves a gateway the spans that no worker will write. `turn` is a Turn of spans.py.
local function owe_spans(g, turn, outcome)
  turn.traceparent, turn.id, turn.model, turn.ended = get(g, 'traceparent'), id_of(g), g.model, now
  local owed = { turn = turn, attributes = get(g, 'traced'), outcome = outcome }
  call('RPUSH', SPANS, cjson.encode(owed))
  call('LTRIM', SPANS, -10000, -1)
  call('PEXPIRE', SPANS, 600000)
end

-- For a claim that ends without its worker: it is gone, or else `outcome` says why.
local function note_lost_attempt(g, outcome)
  local traced, number, worker, waited, began = read_fields(RECORD .. g.address, 'traced',
    'attempts', 'worker', 'waited', 'claimed_at')
  if not traced then return end
  owe_spans(g, {
    number = tonumber(number), worker = worker, waited = tonumber(waited), began = tonumber(began),
  }, outcome or 'lost')
end

local function note_unserved_wait(g)
  local traced, attempts, queued_at = read_fields(RECORD .. g.address, 'traced', 'attempts',
    'queued_at')
  if not traced then return end
  owe_spans(g, { number = (attempts or 0) + 1, waited = now - (queued_at or now), began = now })
end

-- `series` is a metric's name, a key's name and any further labels.
local function add_total(series, amount)
  call('HINCRBY', TOTALS, cjson.encode(series), digits(amount))
  call('PEXPIRE', TOTALS, METRICS_MS)
end

local function count_usage(g, key, subject, days, usage)
  local day, row = today(), cjson.encode({ key, subject or cjson.null, g.model })
  local sums = cjson.decode(call('HGET', USAGE .. day, row) or '[0,0,0,0]')
  call('HSET', USAGE .. day, row, string.format('[%d,%d,%d,%d]', sums[1] + 1,
    sums[2] + usage.prompt, sums[3] + usage.cached, sums[4] + usage.completion))
  if call('ZADD', ROWS .. day, 0, row) == 1 then
    add_overhead(g.address, 'usage ' .. day, 2 * #row + ROW_BYTES, (day + 1 + days) * DAY_MS)
  end
  keep(USAGE .. day, (day + 1 + days) * DAY_MS)
  keep(ROWS .. day, (day + 1 + days) * DAY_MS)

  -- Counted with no budget too, so that one set at noon knows of the morning.
  local spent = digits(usage.prompt + usage.completion)
  call('HINCRBY', SPENT .. day, key_tag(g.address), spent)
  if subject then call('HINCRBY', SPENT .. day, owner_of(g.address), spent) end
  keep(SPENT .. day, (day + 1) * DAY_MS)

  for kind, tokens in pairs(usage) do add_total({ 'key_tokens', key, g.model, kind }, tokens) end
end

-- A webhook holds all that it says, so that it outlives a generation that is deleted.
local function owe_webhooks(g, about)
  local pending, last_try = WEBHOOKS .. key_tag(g.address), now + get(g, 'webhook_ms')
  local is_background_response = g.unwatched == 'run' and string.find(about.id, '^resp_')
    and call('HEXISTS', RECORD .. g.address, METADATA) == 1
  for _, kind in ipairs({ 'generation', is_background_response and 'response' or nil }) do
    local name = g.address .. ' ' .. digits(g.created) .. ' ' .. kind
    about.kind = kind
    call('HSET', WEBHOOK .. name, 'about', cjson.encode(about), 'last_try', last_try,
      'retention', g.retention)
    keep(WEBHOOK .. name, last_try + LAST_TRY_MS)
    weigh_keys(name, 0, WEBHOOK .. name)
    call('ZADD', pending, now, name)
  end
  keep(pending, last_try + LAST_TRY_MS)
  keep(RECORD .. g.address, last_try + LAST_TRY_MS + g.retention)
  keep(LOG .. g.address, last_try + LAST_TRY_MS + g.retention)
end

-- The last thing that the end of a generation does. That happens once, so this counts once.
local function close_account(g, reason, error, prompt_tokens, cached_tokens)
  local key, subject, days, webhook = read_fields(RECORD .. g.address, 'key', 'subject',
    'usage_days', 'webhook')
  local usage = {
    prompt = tonumber(prompt_tokens), cached = tonumber(cached_tokens), completion = g.tokens,
  }
  if days then count_usage(g, key, subject, days, usage) end
  if webhook then
    owe_webhooks(g, {
      id = id_of(g), model = g.model, subject = subject or nil, repeated = webhook, usage = usage,
      finish_reason = reason, error = error or nil, time = math.floor(now / 1000),
    })
  end
end
