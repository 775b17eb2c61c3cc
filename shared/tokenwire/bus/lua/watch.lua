-- Renews the watch on generations, and queues again those that were paused.
-- Arguments: addresses; limits, for a new viewer, who has to be admitted like a new request.
-- Answer: {tasks, a {state, last seq, queue position} for each address}, or a refusal.
local tasks, reports = {}, {}
for i, address in ipairs(args.addresses) do
  local g = load(address)
  if not g then
    reports[i] = { 'missing', -1, 0 }
  else
    local refused = g.state == 'paused' and args.limits
      and capacity_refusal(address, g.model, 1, args.limits)
    if refused then return refused end
    if g.state ~= 'done' then renew_watch(g) end
    if g.state == 'paused' then table.insert(tasks, enqueue(g)) end
    local ahead = g.state == 'queued' and redis.call('ZRANK', QUEUE .. g.model, address)
    reports[i] = { g.state, g.seq, ahead and ahead + 1 or 0 }
  end
end
return { tasks, reports }
