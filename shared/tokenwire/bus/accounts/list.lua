-- Goes through some of an owner's generations, newest first.
-- Arguments: owner (the start of its addresses), chat, state, after (a place), limit.
-- Answer: {an {id, state, place} for each that was found, the place to go on after or nil}.
-- @include accounts/lists
local LOOKS = 200 -- a longer script would hold up the workers' appends

local name = args.chat and chat_list(args.chat)
  or (args.state and args.state ~= 'done') and 'open' or 'all'
local entries = call('ZRANGE', LIST .. owner_of(args.owner),
  '(' .. name .. ' ' .. (args.after or '~'), '[' .. name .. ' ', 'BYLEX', 'REV', 'LIMIT', 0, LOOKS)

local found, place = {}, nil
for _, entry in ipairs(entries) do
  place = string.sub(entry, #name + 2)
  local id = string.match(place, '%-(.*)')
  local state, listed = read_fields(RECORD .. args.owner .. id, 'state', 'listed')
  -- The record may have expired, and its id may have been used again since.
  if listed == place and state == (args.state or state) then
    table.insert(found, { id, state, place })
    if #found == args.limit then break end
  end
end
return { found, #entries == LOOKS and place }
