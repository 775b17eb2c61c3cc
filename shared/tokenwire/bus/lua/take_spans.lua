-- Hands a gateway spans to export.
-- Arguments: count.
-- Answer: what `owe_spans` in lib/accounts.lua has listed.
return call('LPOP', SPANS, args.count) or {}
