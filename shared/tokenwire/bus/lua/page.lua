-- Reads some of a log: never so much that the answer would take Redis's time or memory.
-- Arguments: address, first, last (seqs; '+' for the end).
-- Answer: entry ids and stored events, alternating.
local ENTRIES, AT_ONCE = 512, 16

local page, bytes, from = {}, 0, args.first
repeat
  local entries = call('XRANGE', LOG .. args.address, from, args.last, 'COUNT', AT_ONCE)
  for _, entry in ipairs(entries) do
    local id, event = entry[1], entry[2][2]
    page[#page + 1], page[#page + 2], bytes, from = id, event, bytes + #event, '(' .. id
  end
until #entries < AT_ONCE or #page >= 2 * ENTRIES or bytes > LARGE_BYTES
return page
