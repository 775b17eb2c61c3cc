-- Sets some of a hash aside to be moved, unless an earlier batch is still away: see moving.py.
-- Arguments: key, into (a cell's name), delivered (the number of a batch that has arrived).
-- Answer: the batch as JSON, or nil if the hash is empty.
local FIELDS = 200 -- a longer script would hold up the other cell's appends

local id, batch, number = read_fields(RETIRED, 'id', 'batch', 'moves')
if batch and tonumber(number) ~= args.delivered then return batch end
if batch then
  call('HDEL', RETIRED, 'batch', 'into')
  call('HINCRBY', RETIRED, 'moves', 1)
end

local key = args.key
local fields, expires = call('HRANDFIELD', key, FIELDS, 'WITHVALUES'), call('PEXPIRETIME', key)
if #fields == 0 then return nil end
local day, webhook = string.match(key, USAGE .. '(.*)'), string.match(key, WEBHOOK .. '(.*)')
for i = 1, #fields, 2 do
  call('HDEL', key, fields[i])
  if day then call('ZREM', ROWS .. day, fields[i]) end
end
if webhook then call('ZREM', WEBHOOKS .. key_tag(webhook), webhook) end
batch = cjson.encode({
  id = id, number = call('HINCRBY', RETIRED, 'moves', 1), key = key, fields = fields,
  expires = expires, day = day, webhook = webhook,
})
call('HSET', RETIRED, 'batch', batch, 'into', args.into)
return batch
