-- Records one try of a webhook.
-- Arguments: key, name, delivered, wait (ms until the next try).
-- Answer: 'delivered', 'failed' if it will be tried again, 'dropped' if not; nil if it is gone.
-- @include accounts/bytes, accounts/metrics, lifecycle/conversations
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

-- After the last, the receiver gets the usual time to read the job, unless its id has been reused.
local address, created = string.match(args.name, '(%S+) (%d+)')
local created_now, kinds = read_fields(RECORD .. address, 'created', 'webhook_kinds')
if created_now ~= created then return outcome end
for kind in string.gmatch(kinds or 'generation ' .. EARLIER_ANNOUNCED_KIND, '%S+') do
  if call('EXISTS', WEBHOOK .. address .. ' ' .. created .. ' ' .. kind) == 1 then return outcome end
end
call('PEXPIRE', RECORD .. address, retention, 'LT')
call('PEXPIRE', LOG .. address, retention, 'LT')
weigh(address)
return outcome
