-- Adds events to a log. A worker's events pass through as text: cjson would round 64-bit seeds.
-- @include lifecycle/record

-- The message is published, and stored from `from` on: see `wire_form` in entries.py.
function add_entry(log, address, id, type, message, from)
  redis.call('XADD', log, id, type, string.sub(message, from))
  redis.call('PUBLISH', CHANNEL .. address, message)
end

function last_entry_id(g)
  local last = call('XREVRANGE', LOG .. g.address, '+', '-', 'COUNT', 1)[1]
  return last and last[1]
end

-- An event of the scripts' own, from its fields' names and values, under the stamp before it. The
-- caller stores the new seq.
function emit(g, type, fields)
  local stamp = digits(now)
  if g.seq >= 0 then
    -- The length of a log that has been trimmed is less than its last seq.
    local seq, last_stamp = string.match(last_entry_id(g) or '', '(%d+)%-(%d+)')
    g.seq, stamp = math.max(g.seq, tonumber(seq) or 0), last_stamp or stamp
  end
  g.seq = g.seq + 1
  local members = { string.format('"type":"%s","id":"%s","seq":%d', type, id_of(g.address), g.seq) }
  for i = 1, #fields, 2 do
    table.insert(members, cjson.encode(fields[i]) .. ':' .. cjson.encode(fields[i + 1]))
  end
  local id = digits(g.seq) .. '-' .. stamp
  local head = id .. ' ' .. type .. ' '
  add_entry(LOG .. g.address, g.address, id, type, head .. '{' .. table.concat(members, ',') .. '}',
    #head + 1)
end

-- A worker's entries, in their wire form, and its fields for the record.
function write(g, entries, tokens, fields)
  for _, entry in ipairs(entries) do add_entry(LOG .. g.address, g.address, unpack(entry)) end
  g.seq, g.tokens = g.seq + #entries, g.tokens + tokens
  if tokens > 0 then g.last_token = now end
  if #entries + #fields > 0 then
    set(g, 'seq', g.seq, 'completion_tokens', g.tokens, 'last_token', g.last_token or '',
      unpack(fields))
  end
end
