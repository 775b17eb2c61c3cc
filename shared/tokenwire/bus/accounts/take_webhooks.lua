-- Lends a gateway the webhooks that are due, and renews those that it is sending. If the gateway
-- dies, they simply fall due again.
-- Arguments: keys ({key, tag, sending (names), room} each).
-- Answer: a {key, name, what it is about, tries that failed} for each webhook taken.
-- @include accounts/metrics
local LOAN_MS = 3000

local taken = {}
for _, each in ipairs(args.keys) do
  local pending = WEBHOOKS .. each.tag
  for _, name in ipairs(each.sending) do call('ZADD', pending, 'XX', now + LOAN_MS, name) end
  for _, name in ipairs(call('ZRANGE', pending, 0, now, 'BYSCORE', 'LIMIT', 0, each.room)) do
    local about, failures = read_fields(WEBHOOK .. name, 'about', 'failures')
    if about then
      call('ZADD', pending, now + LOAN_MS, name)
      table.insert(taken, { each.key, name, about, tonumber(failures) or 0 })
    else -- it expired behind others
      call('ZREM', pending, name)
      add_total({ 'webhooks', each.key, 'dropped' }, 1)
    end
  end
end
return taken
