-- Reads a record, with the counts that append.lua's short path leaves behind made up.
-- Arguments: address, fields, large (whether the caller has waited its turn for a large answer).
-- Answer: their values, or nil if they are large and the caller has not.
-- @include lifecycle/conversations, lifecycle/record
local record = RECORD .. args.address
local g = load(args.address)
local known = g and { seq = digits(g.seq), completion_tokens = digits(g.tokens) } or {}

local bytes = 0
for _, field in ipairs(args.fields) do
  bytes = bytes + (field == 'request' and tonumber(call('HGET', record, 'request_bytes'))
    or call('HSTRLEN', record, field))
end
if bytes > LARGE_BYTES and not args.large then return nil end

local values = {}
for i, field in ipairs(args.fields) do
  values[i] = known[field] or field == 'request' and read_request(args.address)
    or call('HGET', record, field)
end
return values
