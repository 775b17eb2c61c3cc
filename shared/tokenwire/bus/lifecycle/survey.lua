-- Says whether a generation is here, and what its key and its owner hold.
-- Arguments: address, of a generation or a group.
-- Answer: {a Copy of record.py or nil, the key's Held of accounts/account.py, the owner's}.
-- @include accounts/usage
local function held(tag)
  local spent, stored = call('HGET', SPENT .. today(), tag), call('HGET', BYTES, tag)
  return { call('ZCOUNT', OPEN .. tag, now, '+inf'), tonumber(spent) or 0, tonumber(stored) or 0 }
end

local address = args.address
local first = call('EXISTS', RECORD .. address) == 0 and call('EXISTS', GROUP .. address) == 1
  and address .. '-0' or address
local unchecked, created, group = read_fields(RECORD .. first, 'unchecked', 'created', 'group')
local copy = created and { tonumber(unchecked) or 0, tonumber(created), group or address }
return { copy, held(key_tag(address)), held(owner_of(address)) }
