-- Lists the workers that are alive or were a moment ago.
-- Arguments: none.
-- Answer: {info, alive (1 or 0), prompt tokens, cached tokens} for each.
local found = {}
local entries = call('ZRANGE', WORKERS, 0, -1, 'WITHSCORES')
for i = 1, #entries, 2 do
  local info = call('GET', WORKER .. entries[i])
  if info then
    local prompt, cached = read_fields(MEMBER .. entries[i], 'prompt_tokens', 'cached_tokens')
    local alive = tonumber(entries[i + 1]) > now and 1 or 0
    table.insert(found, { info, alive, tonumber(prompt) or 0, tonumber(cached) or 0 })
  end
end
return found
