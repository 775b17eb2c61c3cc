-- Reads a page of usage, in the order of day, key, subject and model.
-- Arguments: first, last (days since 1970), whose (a list: empty, a key's name, or that and a
--   subject), after (the last row seen on the first day, or ''), count.
-- Answer: a {day, row, sums} for each row.
local prefix = #args.whose > 0 and string.sub(cjson.encode(args.whose), 1, -2) .. ',' or '['
local found = {}
for day = args.first, args.last do
  local from = '[' .. prefix
  -- A cursor is the caller's text, and must not lead out of the caller's rows.
  if day == args.first and string.sub(args.after, 1, #prefix) == prefix then
    from = '(' .. args.after
  end
  local rows = call('ZRANGE', ROWS .. day, from, '(' .. prefix .. '\255', 'BYLEX',
    'LIMIT', 0, args.count - #found)
  for _, row in ipairs(rows) do
    table.insert(found, { day, row, call('HGET', USAGE .. day, row) })
  end
  if #found == args.count then break end
end
return found
