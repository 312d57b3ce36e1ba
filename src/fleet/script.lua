-- Tidegate's one Redis script. It mirrors src/limit, on Redis's clock.
--
-- Arguments, stored values and the reply are little-endian doubles that hold whole numbers:
-- microseconds, and amounts in hundred-thousandths.
-- KEYS: the sequence number, the feed of usage, the feed of everything else, then one per operation.
-- ARGV: a cursor into each feed (none: do not poll), then one per operation.
-- The reply is rows, each led by its length: a header, one per operation, one per change.
local call, fmod, min, max = redis.call, math.fmod, math.min, math.max
local MAX_STORED, FEED_LENGTH, POLL_LENGTH, LONGEST = 4e15, 100000, 250, 4e14
local CONTINUOUS, ALIGNED, CLOCK_MENDED = 0, 2, 3.6e9
local TAKE, ADJUST, USAGE, CLOSE = 1, 2, 3, 4

local time = call('TIME')
local now = time[1] * 1e6 + time[2]

local function whole(n) return string.format('%.0f', n) end
local function pack(row) return struct.pack('<' .. string.rep('d', #row), unpack(row)) end
local function read(text)
  if type(text) ~= 'string' or #text > 800 or #text % 8 ~= 0 then return {} end
  local row = {struct.unpack('<' .. string.rep('d', #text / 8), text)}
  row[#row] = nil
  return row
end

-- What is not ours counts as missing, or one bad value would fail every call that names it.
-- This gives nil for a key of another type.
local function try(...)
  local reply = redis.pcall(...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  -- Any other error, such as a missing permission, must not make every bucket look full.
  if not reply.err:find('WRONGTYPE') then call(...) end
  return nil
end
-- Every value of ours has an odd length. Some kinds have one `length`, but for a reset's lone zero.
local function load(key, length)
  local row = read(try('GET', key))
  if #row % 2 == 0 or #row ~= (length or #row) then return {} end
  for _, n in ipairs(row) do
    if not (n >= 0 and n < 2^53 and n % 1 == 0) then return {} end
  end
  return row
end
local function millis(life) return math.ceil(min(max(life, 0), LONGEST) / 1000) + 1000 end
local function save(key, row, life) call('SET', key, pack(row), 'PX', whole(millis(life))) end

local sequence = load(KEYS[1], 1)[1] or 0
if sequence < now or sequence > now + LONGEST then sequence = now end
-- Writing first makes a replica or a full server fail before anything is changed.
save(KEYS[1], {sequence + #KEYS}, 6e7)

-- A missing permission must fail every call, or the breaker would never open. These change nothing,
-- but for deleting a feed of another type.
if not try('ZREMRANGEBYRANK', KEYS[2], 1, 0) then call('PEXPIRE', KEYS[2], 0) end
if not try('ZRANGEBYSCORE', KEYS[3], 1, 0) then call('PEXPIRE', KEYS[3], 0) end
call('ZADD', KEYS[2], 'XX', 0, '')
call('PEXPIRE', KEYS[1], call('PTTL', KEYS[1]))

local feed_life = {}
local function publish(feed, key, life)
  sequence = sequence + 1
  call('ZADD', feed, whole(sequence), key)
  feed_life[feed] = max(feed_life[feed] or 0, millis(life))
end

-- The quotient and remainder of a * b / c, exactly, though the product may not fit a double.
local function muldiv(a, b, c)
  if a * b < 2^53 then
    local rest = fmod(a * b, c)
    return (a * b - rest) / c, rest
  end
  local quotient, rest, unit_rest = 0, 0, fmod(a, c)
  local unit = (a - unit_rest) / c
  for bit = 52, 0, -1 do
    quotient, rest = quotient * 2, rest * 2
    if rest >= c then quotient, rest = quotient + 1, rest - c end
    if b >= 2^bit then
      b, quotient, rest = b - 2^bit, quotient + unit, rest + unit_rest
      if rest >= c then quotient, rest = quotient + 1, rest - c end
    end
  end
  return quotient, rest
end
local function muldiv_up(a, b, c)
  local quotient, rest = muldiv(a, b, c)
  return rest > 0 and quotient + 1 or quotient
end

-- A bucket's operation is {code, capacity, gain, step, pace, slowest gain, slowest step, ...}
-- and its state is {spent, at, round}.
local function advanced(op, state)
  local spent, at, gain, step, pace = state[1] or 0, state[2] or 0, op[3], op[4], op[5]
  if pace == ALIGNED and at - now > step + CLOCK_MENDED then spent, at = 0, 0 end
  local t = max(now, at)
  local steps, rest = muldiv(t - (pace == ALIGNED and at - fmod(at, step) or at), 1, step)
  spent = max(spent - steps * gain, 0)
  local level = spent - (pace == CONTINUOUS and muldiv(rest, gain, step) or 0)
  if level > 0 then return {spent, t - rest, state[3] or 0}, level end
  return {0, pace == ALIGNED and t - fmod(t, step) or t, fmod(t, 2^32)}, 0
end

local function save_bucket(key, op, state)
  save(key, state, state[2] - now + (state[1] / op[6] + 1) * op[7])
end

-- Operations first to last are one request's: {..., max_wait, cost, lease wanted}.
local function take(ops, first, last, rows)
  local admitted, judged = 1, {}
  for i = first, last do
    local op = ops[i]
    local state, level = advanced(op, load(KEYS[i + 3], 3))
    local ready, room = now, max(op[2] - max(op[9], 1), 0)
    if level > room then
      local excess = state[1] - room
      ready = state[2] + (op[5] == CONTINUOUS and muldiv_up(excess, op[4], op[3]) or muldiv_up(excess, 1, op[3]) * op[4])
    end
    local fits = (ready - now <= op[8] and state[1] + op[9] <= MAX_STORED) and 1 or 0
    admitted, judged[i] = min(admitted, fits), {state, level, min(ready, 2^53 - 1), fits}
  end
  for i = first, last do
    local op, lease = ops[i], 0
    local state, level, ready, fits = unpack(judged[i])
    if admitted == 1 then
      lease = min(op[10], max(op[2] - level - op[9], 0))
      state[1] = state[1] + op[9] + lease
      if op[9] + lease > 0 then save_bucket(KEYS[i + 3], op, state) end
    end
    rows[i + 1] = {state[1], state[2], state[3], admitted, fits, ready, lease}
  end
end

-- {..., change, round or -1, spent and at of a waiter's charge or -1}
local function adjust(key, op)
  local state, level = advanced(op, load(key, 3))
  local overtaken = op[10] >= 0 and level > max(op[2], (select(2, advanced(op, {op[10], op[11]}))))
  if op[8] > 0 then
    state[1] = state[1] + min(op[8], max(2 * op[2] - level, 0))
  elseif level > 0 and (op[9] < 0 or op[9] == state[3]) and not overtaken then
    state[1] = max(state[1] + op[8], 0)
  else
    return state
  end
  save_bucket(key, op, state)
  return state
end

-- {code, window, cell width, change}; the state is {latest, age, amount, age, amount, ...}.
local function usage(key, op)
  local old, window, width, change = load(key), op[2], op[3], op[4]
  local before = old[1] or 0
  local latest = change > 0 and max(now, before) or before
  local start = before - fmod(before, width)
  local shift, state = (latest - fmod(latest, width) - start) / width, {latest}
  for i = 2, #old - 1, 2 do
    if (old[i] == 0 and before or start - (old[i] - 1) * width) + window > max(now, latest) then
      state[#state + 1] = old[i] + shift
      state[#state + 1] = old[i + 1]
    end
  end
  if change > 0 and state[#state - 1] ~= 0 then
    state[#state + 1] = 0
    state[#state + 1] = 0
  end
  while change ~= 0 and #state > 1 do
    local amount = state[#state] + change
    if amount > 0 then
      state[#state], change = min(amount, MAX_STORED), 0
    else
      change = amount
      state[#state] = nil
      state[#state] = nil
    end
  end
  save(key, state, window)
  publish(KEYS[2], key, window)
  return state
end

local ops, rows, first = {}, {{}}, 1
for i = 1, #ARGV - 1 do
  local op, key = read(ARGV[i + 1]), KEYS[i + 3]
  ops[i], rows[i + 1] = op, {}
  if op[1] == TAKE then
    -- The last number says whether the next operation is of the same request.
    if op[11] == 0 then take(ops, first, i, rows) end
  elseif op[1] == ADJUST then
    rows[i + 1] = adjust(key, op)
  elseif op[1] == USAGE then
    rows[i + 1] = usage(key, op)
  elseif op[1] ~= CLOSE then
    -- A reset. Every kind of state reads a lone zero as untouched.
    save(key, {0}, 6e7)
    publish(KEYS[3], key, 6e7)
  elseif now + op[2] > (load(key, 1)[1] or 0) then
    save(key, {now + op[2]}, op[2])
    publish(KEYS[3], key, op[2])
  end
  if op[1] ~= TAKE or op[11] == 0 then first = i + 1 end
end

for feed, life in pairs(feed_life) do
  -- Scores that were never given out would outrank ours, and crowd them out of a full feed.
  local strays = #call('ZRANGEBYSCORE', feed, '(' .. whole(sequence), '+inf')
  if strays > 0 then call('ZREMRANGEBYRANK', feed, -strays, -1) end
  call('ZREMRANGEBYRANK', feed, 0, -FEED_LENGTH - 1)
  if call('PTTL', feed) < life then call('PEXPIRE', feed, whole(life)) end
end

-- A key of ours is the namespace's prefix, then its table and its fingerprint: 32 hex digits.
local prefix = KEYS[1]:sub(1, -#'sequence' - 1)
local function is_ours(key)
  return #key == #prefix + 32 and key:sub(1, #prefix) == prefix and not key:find('[^0-9a-f]', -32)
end

local header = {now, 0, 0, 0}
for n, cursor in ipairs(read(ARGV[1])) do
  -- A cursor from the future was another server's.
  if cursor > sequence then cursor = 0 end
  local changed = call('ZRANGEBYSCORE', KEYS[n + 1], whole(cursor + 1), whole(sequence), 'WITHSCORES', 'LIMIT', 0, POLL_LENGTH)
  for i = 1, #changed, 2 do
    local key, score, row = changed[i], tonumber(changed[i + 1]), {}
    cursor = math.floor(score)
    if cursor == score and is_ours(key) then
      for at = -32, -8, 8 do row[#row + 1] = tonumber(key:sub(at, at + 7), 16) end
      for _, number in ipairs(load(key)) do row[#row + 1] = number end
      if #row > 4 then rows[#rows + 1] = row end
    end
  end
  header[n + 1] = cursor
  if #changed == 2 * POLL_LENGTH then header[4] = 1 end
end
rows[1] = header

for i, row in ipairs(rows) do rows[i] = struct.pack('<d', #row) .. pack(row) end
return table.concat(rows)
