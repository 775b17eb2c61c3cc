-- Queues the webhooks that announce a job's end. Each holds all that it says, so that it outlives
-- a job that is deleted, and keeps one that is not readable until it is delivered.
-- @include accounts/bytes, lifecycle/record
local LAST_TRY_MS = 60000 -- what a webhook's last try may take

local function earlier_kinds(g)
  local is_announced = g.unwatched == 'run' and call('HEXISTS', RECORD .. g.address, ROUTE_DATA) == 1
    and string.find(id_of(g.address), EARLIER_ANNOUNCED_PREFIX, 1, true) == 1
  return is_announced and 'generation ' .. EARLIER_ANNOUNCED_KIND or 'generation'
end

function queue_webhooks(g, reason, error, usage)
  local repeated, kinds, subject, patience = read_fields(RECORD .. g.address, 'webhook',
    'webhook_kinds', 'subject', 'webhook_ms')
  if not repeated then return end
  local about = {
    id = id_of(g.address), model = g.model, subject = subject or nil, repeated = repeated,
    usage = usage, finish_reason = reason, error = error or nil, time = math.floor(now / 1000),
  }
  local pending, last_try = WEBHOOKS .. key_tag(g.address), now + patience
  kinds = kinds or earlier_kinds(g)
  set(g, 'webhook_kinds', kinds)
  for kind in string.gmatch(kinds, '%S+') do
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
