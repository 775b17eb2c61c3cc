-- Writes again what Redis has lost of a log, or ends a generation whose log nobody can make whole.
-- Arguments: address, fence; and from a worker that holds the lost part: onto (the last entry id,
--   which it has found among its own), events (in their wire form), record (fields and
--   values), and how its claim ended, if it has: release, finish, error.
-- Answer: as append.lua's for one update, but never 'short'.
-- @include accounts/metrics, lifecycle/record, lifecycle/transitions, log/entries
local g = load(args.address)
if not g or g.state == 'done' then return 'lost' end
local is_claimed = g.fence == args.fence

if not args.onto then
  if not is_claimed then return 'lost' end
  finish(g, 'error', failure('stream_lost', 'Redis has lost a part of the log'))
  return 'error'
end

-- Either this is a retry, or a later claim has gone on from there.
if last_entry_id(g) ~= args.onto then return is_claimed and 'running' or 'lost' end

-- Those that it has taken over from another reply come first, after `started`, and don't count.
local tokens, last_inherited = 0, 1 + (get(g, 'inherited') or 0)
for _, entry in ipairs(args.events) do
  if entry[2] == 'token' and tonumber(string.match(entry[1], '%d+')) > last_inherited then
    tokens = tokens + 1
  end
end
if tokens > 0 then call('HSETNX', RECORD .. g.address, 'first_token', now) end
tally(g.model, 'tokens', 'completion', tokens)
write(g, args.events, tokens, args.record)

if args.finish then
  finish(g, args.finish, args.error)
elseif g.state ~= 'paused' and (args.release or not is_claimed) then
  -- Whoever the record names knows nothing of these events, so it needs a new claim.
  enqueue(g, true)
end
return outcome_of(g)
