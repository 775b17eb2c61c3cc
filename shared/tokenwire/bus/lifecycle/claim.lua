-- Gives a queued generation to the worker that it is reserved for. Any other task for it gets nil.
-- Arguments: address, fence, worker (a member's id), weights (their fingerprint), fields (to read).
-- Answer: {last seq, its request unless that is large, the request that it shares with its group,
--   the pool's largest context, 1 if its thinking is to end, the record's fields}, or nil.
-- @include accounts/metrics, lifecycle/conversations, lifecycle/record, lifecycle/transitions
-- @include placement/slots, placement/turns
local g = with_placement(load(args.address))
if not g then return nil end
local worker = member(args.worker)

local function may_claim()
  if g.state ~= 'queued' or (g.reserved or args.worker) ~= args.worker then return false end
  local weights = get(g, 'weights') or args.weights
  if weights ~= args.weights or worker and not can_continue(worker, g) then
    -- A slot can be kept for a reply before its first worker has said what it needs.
    if g.reserved then enqueue(g, true) end
    return false
  end
  -- A task that outlasted its reservation is still good, if the slot is.
  return g.reserved or not worker or worker.taken < worker.slots
end

-- The same fence again is a retry whose first answer was lost.
if g.fence ~= args.fence then
  if worker then
    local up_to = math.max(worker.claimed_up_to, g.reserved == worker.id and g.reserved_at or 0)
    call('HSET', MEMBER .. worker.id, 'claimed_at', now, 'claimed_up_to', up_to,
      'barred_until', 0)
  end
  if not may_claim() or not settle(g) or not check_bytes(g) then return nil end
  if not g.reserved then take_slot(args.worker, g.address) end
  if call('ZSCORE', QUEUE .. g.lane, g.address) then use_share(g) end
  local waited = now - (g.queued_at or g.created)
  enter(g, 'running', args.fence)
  set(g, 'worker', worker and worker.name or args.worker, 'holder', args.worker, ISOLATED, 0,
    'claimed_at', now, 'waited', waited)
  call('HDEL', RECORD .. g.address, 'reserved', 'stranded')
  call('HINCRBY', RECORD .. g.address, 'attempts', 1)
  call('HSETNX', RECORD .. g.address, 'claimed', now)
  call('HSETNX', RECORD .. g.address, 'min_version', OLDEST_READER)
  call('ZREM', WAITS, g.address)
  index(DUE, now + LEASE_MS, g)
  observe(g.model, 'wait', waited)
end

local group, shared, bytes = read_fields(RECORD .. g.address, 'group', 'shared', 'request_bytes')
return {
  g.seq, (shared or (tonumber(bytes) or 0) <= LARGE_BYTES) and read_request(g.address),
  shared and call('HGET', GROUP .. group, shared), largest_context(g.lane),
  call('EXISTS', END_THINKING .. g.address),
  call('HMGET', RECORD .. g.address, unpack(args.fields)),
}
