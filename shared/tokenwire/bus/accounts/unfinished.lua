-- Goes through some of every owner's unfinished jobs, by state and then by address.
-- Arguments: states (in order), prefix (of addresses), subject, model, id, after (an entry), limit.
-- Answer: {{entry, key, subject, model, worker, age in ms, tokens} for each that was found, the
--   entry to go on after or nil}.
-- @include lifecycle/record
local LOOKS = 500 -- a longer script would hold up the workers' appends

local function has_id(address)
  return not args.id or args.id == id_of(address)
    or call('HGET', RECORD .. address, 'group') == owner_of(address) .. '.' .. args.id
end

local found, looks = {}, 0
for _, state in ipairs(args.states) do
  local start = state .. ' ' .. args.prefix
  local is_resumed = args.after and string.sub(args.after, 1, #start) == start
  local from = is_resumed and '(' .. args.after or '[' .. start
  for _, entry in ipairs(call('ZRANGE', UNFINISHED, from, '(' .. start .. '\255', 'BYLEX', 'LIMIT',
    0, LOOKS - looks)) do
    local address = string.sub(entry, #state + 2)
    local state_now, key, subject, model, worker = read_fields(RECORD .. address, 'state', 'key',
      'subject', 'model', 'worker')
    if state_now ~= state then -- its record has expired, or was evicted
      call('ZREM', UNFINISHED, entry)
    elseif model == (args.model or model) and subject == (args.subject or subject)
      and has_id(address) then
      local g = load(address)
      worker = state == 'running' and worker
      table.insert(found, { entry, key or '', subject, model, worker, now - g.created, g.tokens })
    end
    looks = looks + 1
    if #found == args.limit or looks == LOOKS then return { found, entry } end
  end
end
return { found, false }
