-- Records one try of a webhook.
-- Arguments: key, name, delivered, wait (ms until the next try).
-- Answer: 'delivered', 'failed' if it will be tried again, 'dropped' if not; nil if it is gone.
local last_try, retention = read_fields(WEBHOOK .. args.name, 'last_try', 'retention')
if not last_try then return nil end

local pending = WEBHOOKS .. key_tag(args.name)
local outcome = args.delivered and 'delivered' or now < tonumber(last_try) and 'failed' or 'dropped'
add_total({ 'webhooks', args.key, outcome }, 1)
if outcome == 'failed' then
  call('HINCRBY', WEBHOOK .. args.name, 'failures', 1)
  call('ZADD', pending, 'XX', math.min(now + args.wait, last_try), args.name)
  return outcome
end
call('DEL', WEBHOOK .. args.name)
call('ZREM', pending, args.name)
free(args.name)

-- The receiver gets the usual time to read the generation, unless its id has been reused.
local address, created = string.match(args.name, '(%S+) (%d+)')
local stem = WEBHOOK .. address .. ' ' .. created
if tonumber(call('HGET', RECORD .. address, 'created')) == tonumber(created)
  and call('EXISTS', stem .. ' generation', stem .. ' response') == 0 then
  call('PEXPIRE', RECORD .. address, retention, 'LT')
  call('PEXPIRE', LOG .. address, retention, 'LT')
  weigh(address)
end
return outcome
