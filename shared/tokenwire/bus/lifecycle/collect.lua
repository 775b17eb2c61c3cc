-- Takes a piece's result out of Redis, and leaves nothing of the piece.
-- Arguments: address.
-- Answer: the result, or nil if there is none.
-- @include lifecycle/conversations
local result = call('HGET', RECORD .. args.address, 'result')
if not result then return nil end
call('UNLINK', RECORD .. args.address, LOG .. args.address)
weigh(args.address)
return result
