-- Says that a worker is alive, or has left, and renews the leases that are still its own.
-- Arguments: id, info (JSON text), claims (addresses by fence), leaving.
-- Answer: nil.
local alive_until = args.leaving and now - 1 or now + LEASE_MS
redis.call('SET', WORKER .. args.id, args.info, 'PXAT', alive_until + MODEL_MEMORY_MS)
redis.call('ZADD', WORKERS, alive_until, args.id)
redis.call('ZREMRANGEBYSCORE', WORKERS, 0, now - MODEL_MEMORY_MS)
keep(WORKERS, alive_until + MODEL_MEMORY_MS)
record_contact()

for fence, address in pairs(args.claims) do
  local g = load(address)
  -- A timeout holds even for one that is stuck before its first step.
  if g and g.fence == fence and (now < g.deadline or settle(g)) then index(DUE, alive_until, g) end
end
