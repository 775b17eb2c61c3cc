-- Lists the workers that are alive or were a moment ago.
-- Arguments: none.
-- Answer: {info, alive (1 or 0)} for each.
local found = {}
local entries = redis.call('ZRANGE', WORKERS, 0, -1, 'WITHSCORES')
for i = 1, #entries, 2 do
  local info = redis.call('GET', WORKER .. entries[i])
  if info then table.insert(found, { info, tonumber(entries[i + 1]) > now and 1 or 0 }) end
end
return found
