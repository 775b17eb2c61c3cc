-- Reads a record, with the counts that append.lua's short path leaves behind made up.
-- Arguments: address, fields.
-- Answer: their values.
local g = load(args.address)
local counts = g and { seq = digits(g.seq), completion_tokens = digits(g.tokens) } or {}
local values = redis.call('HMGET', RECORD .. args.address, unpack(args.fields))
for i, field in ipairs(args.fields) do values[i] = counts[field] or values[i] end
return values
