-- Gives a queued generation to one worker. Any other task for it gets nil, so tasks may be doubled.
-- Arguments: address, fence, worker, weights (their fingerprint).
-- Answer: {last seq, {request, prompt ids, strikes}}, 'other weights', or nil.
local g = load(args.address)
if not g then return nil end

-- The same fence again is a retry whose first answer was lost.
if g.fence ~= args.fence then
  if g.state ~= 'queued' or not settle(g) then return nil end
  -- Other weights would continue the reply with another model's words.
  local weights = get(g, 'weights')
  if weights and weights ~= args.weights then return 'other weights' end

  local head = redis.call('ZRANGE', QUEUE .. g.model, 0, 0)[1]
  if head and head ~= g.address and redis.call('EXISTS', RECORD .. head) == 1 then
    redis.call('HSET', RECORD .. head, 'overtaken', 1)
  end
  enter(g, 'running', args.fence)
  set(g, 'worker', args.worker, ISOLATED, 0)
  redis.call('HSETNX', RECORD .. g.address, 'claimed', now)
  index(DUE, now + LEASE_MS, g)
end
return { g.seq, redis.call('HMGET', RECORD .. g.address, 'request', 'prompt_ids', 'strikes') }
