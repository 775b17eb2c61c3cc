-- A key's images are kept once each, for as long as the last job that names them.
-- @include accounts/bytes

-- Those of `images` ({digest, bytes} each) that are not stored, and their bytes.
function missing_images(address, images)
  local missing, bytes = {}, 0
  for _, image in ipairs(images) do
    if call('EXISTS', IMAGE .. key_tag(address) .. image[1]) == 0 then
      missing[#missing + 1], bytes = image[1], bytes + image[2]
    end
  end
  return missing, bytes
end

-- A job needs its images until `time`, which is 0 if it is being erased.
function keep_images(address, time)
  for digest in string.gmatch(call('HGET', RECORD .. address, 'images') or '', '%S+') do
    local image, users = IMAGE .. key_tag(address) .. digest, IMAGE_USERS .. key_tag(address) .. digest
    -- It counts against the owner who sent it first.
    local item = call('HGET', image, 'item') or owner_of(address) .. '. image ' .. digest
    call('HSET', image, 'item', item)
    call('ZADD', users, time, address)
    call('ZREMRANGEBYSCORE', users, 0, now)
    local last = tonumber(call('ZRANGE', users, -1, -1, 'WITHSCORES')[2])
    if last then
      call('PEXPIREAT', image, last)
      call('PEXPIREAT', users, last)
    else
      call('UNLINK', image)
    end
    weigh_keys(item, 0, image)
  end
end
