-- Looks after the generations that no worker does. Any gateway may run it at any time.
-- Arguments: models (by name, {free: slots, weights: the set of fingerprints being served}).
-- Answer: the tasks to send, {address, model, rank} each.
local OUTAGE_MS = 1000
local EXTRA_LOOKS = 8 -- how far past the free slots a queue is searched for swallowed tasks
local BATCH = 500
local tasks = {}

-- If nobody could sweep, nobody could renew: leases get time to catch up.
local last_sweep, grace_until = read_fields(SWEEP, 'ran', LEASE_GRACE)
grace_until = tonumber(grace_until) or 0
if now - (tonumber(last_sweep) or 0) > OUTAGE_MS then grace_until = now + LEASE_MS end
redis.call('HSET', SWEEP, 'ran', now, LEASE_GRACE, grace_until)
record_contact()

-- A strike is a lost worker with no token since. Only a generation that was running isolated
-- is failed for it: its batch-mates lose the same workers through no fault of theirs.
local function recover(g)
  local strikes = redis.call('HINCRBY', RECORD .. g.address, 'strikes', 1)
  if strikes >= MAX_STRIKES and get(g, ISOLATED) == '1' then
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
  elseif now < grace_until and now < g.deadline then
    index(DUE, math.min(grace_until, g.deadline), g)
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
  local looks, position = free + EXTRA_LOOKS, 0
  while looks > 0 do
    local address = redis.call('ZRANGE', QUEUE .. model, position, position)[1]
    if not address then return end
    local resend_at, overtaken, begun_with = read_fields(RECORD .. address, 'resend_at',
      'overtaken', 'weights')
    position = position + 1
    if not resend_at then
      redis.call('ZREM', QUEUE .. model, address)
    elseif not begun_with or weights[begun_with] then
      -- Only these count: one that no live worker can continue must block nobody.
      looks = looks - 1
      if now >= tonumber(resend_at) and (free > 0 or overtaken == '1') then
        redis.call('HSET', RECORD .. address, 'resend_at', now + RESEND_MS, 'overtaken', 0)
        table.insert(tasks, { address, model, RESUMED_RANK })
        free = free - 1
      end
    end
  end
end

for model, served in pairs(args.models) do resend(model, served.free, served.weights) end
return tasks
