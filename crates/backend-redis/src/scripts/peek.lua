local out = {}
for i, key in ipairs(KEYS) do
  local value, left = redis.pcall('GET', key), redis.call('PTTL', key)
  out[i] = type(value) == 'string' and left >= 0 and {value, left} or 0
end
return out
