local out = {}
for i, key in ipairs(KEYS) do
  out[i] = 0
  if type(redis.pcall('GET', key)) == 'string' then
    local done = redis.pcall('INCR', key)
    -- Read back as text, because Lua would round the number.
    if type(done) == 'number' then out[i] = redis.call('GET', key)
    elseif not string.find(done.err, 'integer') and not string.find(done.err, 'overflow') then
      out[i] = done
    end
  end
end
return out
