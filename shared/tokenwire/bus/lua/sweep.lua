-- Looks after the generations that no worker does. Any gateway may run it at any time.
-- Returns the tasks to send.
local OUTAGE_MS = 1000
local MAX_STRIKES = 3
local BATCH = 500
local tasks = {}

-- If nobody could sweep, nobody could renew: leases get time to catch up.
local times = redis.call('HMGET', SWEEP, 'ran', 'grace')
local grace = tonumber(times[2]) or 0
if now - (tonumber(times[1]) or 0) > OUTAGE_MS then grace = now + LEASE_MS end
redis.call('HSET', SWEEP, 'ran', now, 'grace', grace)
note_contact()

-- A strike is a lost worker with no token since. Only a generation that was running alone, on
-- trial, is failed for it: its batch-mates lose the same workers through no fault of theirs.
local function recover(g)
  local strikes = redis.call('HINCRBY', RECORD .. g.address, 'strikes', 1)
  if strikes >= MAX_STRIKES and get(g, 'on_trial') == '1' then
    finish(g, 'error', failure('engine_error',
      strikes .. ' workers died on this request without producing a token'))
  elseif settle(g) then
    table.insert(tasks, enqueue(g))
    tally(g.model, 'failovers', 'lease')
  end
end

for _, address in ipairs(redis.call('ZRANGE', DUE, 0, now, 'BYSCORE', 'LIMIT', 0, BATCH)) do
  local g = load(address)
  if not g or g.state == 'done' then
    redis.call('ZREM', DUE, address)
  elseif now < grace and now < g.deadline then
    index(DUE, math.min(grace, g.deadline), g)
  elseif g.state == 'running' then
    recover(g)
  elseif g.state == 'paused' and now < g.deadline then
    finish(g, 'user_stopped')
  elseif settle(g) then
    index(DUE, math.min(now + WATCH_MS / 2, g.deadline), g)
  end
end

-- A task can be swallowed, for one by a frozen worker's pending pop. It shows as a generation
-- that waits beside a free slot, or while later ones are served.
local function resend(model, free, weights)
  local looks, rank = free + 8, 0
  while looks > 0 do
    local address = redis.call('ZRANGE', QUEUE .. model, rank, rank)[1]
    if not address then return end
    local f = redis.call('HMGET', RECORD .. address, 'resend_at', 'overtaken', 'weights')
    rank = rank + 1
    if not f[1] then
      redis.call('ZREM', QUEUE .. model, address)
    elseif not f[3] or weights[f[3]] then -- one that no live worker can continue must block nobody
      looks = looks - 1
      if now >= tonumber(f[1]) and (free > 0 or f[2] == '1') then
        redis.call('HSET', RECORD .. address, 'resend_at', now + RESEND_MS, 'overtaken', 0)
        table.insert(tasks, { address, model, RESUMED })
        free = free - 1
      end
    end
  end
end

for model, served in pairs(args.models) do resend(model, served.free, served.weights) end
return tasks
