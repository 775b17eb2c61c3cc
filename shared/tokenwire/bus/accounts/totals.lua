-- Reads the metrics that are kept by key.
-- Arguments: tags (of the keys that have a webhook).
-- Answer: {TOTALS as fields and values, how many webhooks are pending for each tag}.
local pending = {}
for i, tag in ipairs(args.tags) do pending[i] = call('ZCARD', WEBHOOKS .. tag) end
return { call('HGETALL', TOTALS), pending }
