-- ARGV holds an expected head, a value and a TTL (0 for none) for each key.
local out = {}
for i, key in ipairs(KEYS) do
  local head = redis.pcall('GETRANGE', key, '0', '31')
  if head.err and string.find(head.err, 'WRONGTYPE') then head = '' end
  local done = head
  if head == ARGV[3 * i - 2] then
    if ARGV[3 * i] == '0' then done = redis.pcall('SET', key, ARGV[3 * i - 1])
    else done = redis.pcall('SET', key, ARGV[3 * i - 1], 'PX', ARGV[3 * i]) end
  end
  out[i] = done.err and done or done.ok and 1 or 0
end
return out
