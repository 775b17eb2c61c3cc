-- What every script starts with: its arguments, the time, and calls to Redis.
args = cjson.decode(ARGV[1])
clock = redis.call('TIME')
now = clock[1] * 1000 + math.floor(clock[2] / 1000)
at_exit = nil -- a function to call once the script has its answer

function digits(number) return number and string.format('%d', number) end

-- Redis 7.2.0 to 7.2.4 would write a multiple of 10^8 with an exponent, and then refuse it as an
-- integer. So no number is left to Redis to write.
function call(...)
  local words, count = { ... }, select('#', ...)
  for i = 2, count do
    local word = words[i]
    if type(word) == 'number' then
      words[i] = string.format(word % 1 == 0 and '%d' or '%.17g', word)
    end
  end
  local reply = redis.pcall(unpack(words, 1, count))
  if type(reply) == 'table' and reply.err then error(reply.err, 2) end -- with the caller's line
  return reply
end

function read_fields(key, ...) return unpack(redis.call('HMGET', key, ...)) end
function first_of(key) return redis.call('ZRANGE', key, '0', '0')[1] end

-- Shared keys live as long as the longest-lived thing in them.
function keep(key, time)
  if call('PEXPIRETIME', key) < time then call('PEXPIREAT', key, time) end
end

-- The parts of an address: see keys.py.
function key_tag(address) return string.sub(address, 1, 16) end
function owner_of(address) return (string.match(address, '[^.]*')) end
function id_of(address) return (string.match(address, '%.(.*)')) end
