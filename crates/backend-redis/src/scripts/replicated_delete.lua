-- WAIT covers only what this connection changed, and an absent key may still be on a replica.
-- So change it in any case. After the first UNLINK, even a full server accepts the SET.
local out = {}
for i, key in ipairs(KEYS) do
  out[i] = redis.call('UNLINK', key)
  if out[i] == 0 then
    redis.call('SET', key, '')
    redis.call('UNLINK', key)
  end
end
return out
