-- Reads some of a log: never so much that the answer would take Redis's time or memory.
-- Arguments: address, first, last (seqs; '+' for the end).
-- Answer: as XRANGE's.
local ENTRIES, AT_ONCE = 512, 16

local page, bytes, from = {}, 0, args.first
repeat
  local entries = call('XRANGE', LOG .. args.address, from, args.last, 'COUNT', AT_ONCE)
  for _, entry in ipairs(entries) do
    page[#page + 1], bytes = entry, bytes + #entry[2][2]
  end
  from = #page > 0 and '(' .. page[#page][1]
until #entries < AT_ONCE or #page >= ENTRIES or bytes > LARGE_BYTES
return page
