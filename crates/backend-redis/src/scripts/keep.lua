-- ARGV holds an initial value and a TTL (0 for none) for each key.
local out, found = {}, {}
for i, key in ipairs(KEYS) do
  out[i] = redis.pcall('GET', key)
  found[i] = type(out[i]) == 'string'
  if not found[i] then
    local done
    if ARGV[2 * i] == '0' then done = redis.pcall('SET', key, ARGV[2 * i - 1])
    else done = redis.pcall('SET', key, ARGV[2 * i - 1], 'PX', ARGV[2 * i]) end
    out[i] = done.err and done or ARGV[2 * i - 1]
  end
end
-- Last, because a script that has written once may write past maxmemory.
for i, key in ipairs(KEYS) do
  if found[i] then
    local left, ttl = redis.call('PTTL', key), ARGV[2 * i]
    if left >= 0 and ttl == '0' then redis.call('PERSIST', key)
    elseif left >= 0 and left < tonumber(ttl) then redis.call('PEXPIRE', key, ttl) end
  end
end
return out
