-- Finds the logs that have become shorter than a worker left them.
-- Arguments: lengths ({address, entries} each).
-- Answer: {position in `lengths`, the log's last entry id} for each that is still unfinished.
-- @include lifecycle/record, log/entries
local short = {}
for position, left in ipairs(args.lengths) do
  local g = call('XLEN', LOG .. left[1]) < left[2] and load(left[1])
  local last = g and g.state ~= 'done' and last_entry_id(g)
  if last then table.insert(short, { position, last }) end
end
return short
