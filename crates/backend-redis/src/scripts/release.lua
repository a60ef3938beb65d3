-- ARGV holds an expected head for each key.
local out = {}
for i, key in ipairs(KEYS) do
  out[i] = redis.pcall('GETRANGE', key, '0', '31') == ARGV[i] and redis.call('UNLINK', key) or 0
end
return out
