-- Adds a batch of take_batch.lua to what is here, once.
-- Arguments: none. ARGV[2] is the batch.
-- Answer: its number.
local batch = cjson.decode(ARGV[2])
local key, moved = batch.key, MOVED .. batch.id
if batch.number <= (tonumber(call('GET', moved)) or 0) then return batch.number end
call('SET', moved, batch.number, 'KEEPTTL')

for i = 1, #batch.fields, 2 do
  local field, value = batch.fields[i], batch.fields[i + 1]
  if batch.webhook then
    call('HSET', key, field, value)
  elseif batch.day then
    local sums = cjson.decode(call('HGET', key, field) or '[0,0,0,0]')
    for j, more in ipairs(cjson.decode(value)) do sums[j] = digits(sums[j] + more) end
    call('HSET', key, field, '[' .. table.concat(sums, ',') .. ']')
    call('ZADD', ROWS .. batch.day, 0, field)
  else
    call('HINCRBY', key, field, value)
  end
end
local index = batch.day and ROWS .. batch.day or batch.webhook and WEBHOOKS .. key_tag(batch.webhook)
if batch.webhook then call('ZADD', index, now, batch.webhook) end
for _, each in ipairs({ moved, key, index }) do keep(each, batch.expires) end
return batch.number
