-- Charges requests to their rates, and does nothing else.
-- Arguments: limits (limits.py), model, count.
-- Answer: a refusal (lib/limits.lua), or nil.
-- @include accounts/limits, accounts/metrics
local refused = charge_rate(args.count)
if refused then tally(args.model, 'refused', refused[1]) end
return refused
