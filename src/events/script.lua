-- The script for deferred events. It never opens one.
--
-- KEYS: the set of queues that are due. The other keys are named beside it.
-- ARGV: the caller's number, how many bytes of events it has room for and the call's number, then five for each order:
-- numbers, a name, an event's id, its sealed label and its sealed parcel.
-- The reply is rows of six numbers and three texts, each text led by its length.
-- Numbers are little-endian doubles that hold whole numbers. Times are microseconds on Redis's clock.
--
-- A key of another type counts as missing, and so does a value that this script did not write. An event
-- whose place in a queue is lost gets it back. One whose parcel is lost gets an empty one, and so fails.
local max = math.max
local ASK, STORE, FINISH, SYNC, CLAIM, TOTALS, SWEEP, LIST, RETRY, DROP, WAKE = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
local EVENT, FOUND = 12, 13
local LEASE, SWEEP_LENGTH, MEND_LENGTH, GONE, FAILED, LONG_REPLY = 5e6, 100, 10, 0, 2, 16384
local QUEUE, ID = '[%w_-]+:' .. string.rep('%x', 16), string.rep('%x', 32)

local due, prefix = KEYS[1], KEYS[1]:sub(1, -#'due' - 1)
local leases, limits, notes = prefix .. 'leases', prefix .. 'limits', prefix .. 'notes'
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

local function is_error(reply, word) return type(reply) == 'table' and reply.err and reply.err:find(word) ~= nil end
local function call(command, key, ...)
  local reply = redis.pcall(command, key, ...)
  if not is_error(reply, '') then return reply end
  if is_error(reply, 'WRONGTYPE') then redis.call('DEL', key) end
  return redis.call(command, key, ...)
end

local function whole(n) return string.format('%.0f', n) end
local function pack(row) return struct.pack('<' .. string.rep('d', #row), unpack(row)) end
local function read(text, count)
  if not text or #text < 8 * count then return nil end
  local row = {struct.unpack('<' .. string.rep('d', count), text)}
  row[#row] = nil
  for _, n in ipairs(row) do
    if not (n >= 0 and n < 2 ^ 53 and n % 1 == 0) then return nil end
  end
  return row
end
local caller, room, serial = unpack(read(ARGV[1], 3))

local rows = {}
local function answer(numbers, ...)
  for i = 1, 6 do numbers[i] = numbers[i] or 0 end
  rows[#rows + 1] = pack(numbers)
  for i = 1, 3 do
    local text = select(i, ...) or ''
    rows[#rows + 1] = pack({#text})
    rows[#rows + 1] = text
  end
end

-- Redis checks its memory only at a script's first write. A full one must take no event, and must
-- still let them be delivered, since that is what frees it.
local is_full = is_error(redis.pcall('ZADD', due, 'XX', 0, ''), 'OOM')
-- These change nothing. A missing permission must fail the call before it is half done.
local nothing = prefix .. 'nothing'
for _, command in ipairs({
  {'HDEL', ''}, {'ZADD', 'XX', 0, ''}, {'ZREM', ''}, {'ZSCORE', ''}, {'ZCARD'}, {'ZRANGEBYSCORE', 1, 0}, {'HGET', ''},
  {'HKEYS'}, {'XADD', 'NOMKSTREAM', '*', '', ''}, {'XDEL', 1}, {'XRANGE', 1, 1}, {'XLEN'}, {'DEL'},
  {'GETRANGE', 0, 0},
}) do
  call(command[1], nothing, unpack(command, 2))
end

-- A queue is named LIMIT:KEY. A limit's failed events are in a stream of their own.
local function limit_of(queue) return queue:match('^[^:]*') end
local function stream(queue, failed) return prefix .. 'stream:' .. (failed == 1 and limit_of(queue) or queue) end
local function index(limit, failed) return prefix .. (failed == 1 and 'failed:' or 'deferred:') .. limit end
local function count(limit) return call('ZCARD', index(limit, 0)), call('ZCARD', index(limit, 1)) end
local function oldest(set, latest, skip, most)
  return call('ZRANGEBYSCORE', set, '-inf', latest, 'LIMIT', whole(skip), whole(most))
end

-- {bytes, keep, the last place given out, who sweeps it, until when}
local function load_limit(limit) return read(call('HGET', limits, limit), 5) or {0, 0, 0, 0, 0} end
local function save_limit(limit, state) call('HSET', limits, limit, pack(state)) end

-- {stored at, size, attempts, last status, place in its stream, failed}, then its queue and its label.
local function load_note(id)
  local text = call('HGET', notes, id)
  local note = read(text, 6)
  if not note or note[6] > 1 then return nil end
  note.queue, note.label = text:match('^(' .. QUEUE .. ') (.*)$', 49)
  return note.queue and note
end
local function save_note(id, note) call('HSET', notes, id, pack(note) .. note.queue .. ' ' .. note.label) end
local function describe(code, tag, id)
  local note = load_note(id)
  if note then answer({code, tag, max(now - note[1], 0), note[3], note[4], note[6]}, note.queue, id, note.label) end
end

-- {holder, whether events have left that the holder may have fetched}
local function load_lease(queue) return read(call('HGET', leases, queue), 2) end
local function lease(queue)
  call('HSET', leases, queue, pack({caller, 0}))
  call('ZADD', due, whole(now + LEASE), queue)
end
local function wake(queue, wait)
  if not load_lease(queue) then call('ZADD', due, 'XX', whole(now + wait), queue) end
end
local function close_if_empty(queue, failed)
  if call('XLEN', stream(queue, failed)) > 0 then return end
  call('DEL', stream(queue, failed))
  if failed == 1 then return end
  call('ZREM', due, queue)
  call('HDEL', leases, queue)
end

-- A stream takes no place before its last. If a stranger's is there, it is made again without that.
local function append(key, place, id, parcel)
  if type(redis.pcall('XADD', key, whole(place) .. '-0', id, parcel)) == 'string' then return end
  local entries = call('XRANGE', key, '-', whole(place - 1))
  call('DEL', key)
  for _, entry in ipairs(entries) do call('XADD', key, entry[1], entry[2][1], entry[2][2]) end
  call('XADD', key, whole(place) .. '-0', id, parcel)
end

local function put(id, note, parcel, wait, keep)
  local limit = limit_of(note.queue)
  local state = load_limit(limit)
  state[1], state[2], state[3] = state[1] + note[2], keep or state[2], max(state[3] + 1, now)
  note[5] = state[3]
  -- HSET has no form that changes nothing, so it goes first.
  save_limit(limit, state)
  append(stream(note.queue, note[6]), note[5], id, parcel)
  save_note(id, note)
  call('ZADD', index(limit, note[6]), whole(note[1]), id)
  if note[6] == 0 then call('ZADD', due, 'NX', whole(now + wait), note.queue) end
end

local function remove(id, note)
  local limit, state = limit_of(note.queue), load_limit(limit_of(note.queue))
  call('XDEL', stream(note.queue, note[6]), whole(note[5]) .. '-0')
  close_if_empty(note.queue, note[6])
  call('HDEL', notes, id)
  call('ZREM', index(limit, note[6]), id)
  if state[1] > 0 then
    state[1] = max(state[1] - note[2], 0)
    save_limit(limit, state)
  end
end

-- From its queue to the failed events, or back to the end of its queue.
local function move(id, note)
  local place = whole(note[5]) .. '-0'
  local entry = call('XRANGE', stream(note.queue, note[6]), place, place)[1]
  remove(id, note)
  note[6] = 1 - note[6]
  put(id, note, entry and entry[2][2] or '', 0)
end

local orders = {}

-- {tag}
orders[ASK] = function(op, queue) answer({ASK, op[2], math.min(call('XLEN', stream(queue, 0)), 1)}) end

-- {tag, wait, most events, most bytes, keep}. The result is 0 if it is stored, 1 past a bound, 2 out of memory.
orders[STORE] = function(op, queue, id, label, parcel)
  local limit, result = limit_of(queue), 0
  local state, deferred, failed = load_limit(limit), count(limit)
  if load_note(id) then
    -- The caller did not hear the answer, and has given the order again.
  elseif is_full then
    result = 2
  elseif deferred + failed >= op[4] or state[1] + #parcel > op[5] then
    result = 1
  else
    put(id, {now, #parcel, 0, 0, 0, 0, queue = queue, label = label}, parcel, op[3], op[6])
  end
  local resumes = not load_lease(queue) and tonumber(call('ZSCORE', due, queue)) or 0
  answer({STORE, op[2], result, max(resumes - now, op[3])}, '', id)
end

-- {place, fate, attempts, status}. Whoever holds the lease by now, what happened to the event stands.
orders[FINISH] = function(op, queue, id)
  local note = load_note(id) or {now, 0, 0, 0, op[2], 0, queue = queue, label = ''}
  if op[3] == GONE then return remove(id, note) end
  local place = whole(op[2]) .. '-0'
  if note[5] ~= op[2] or #call('XRANGE', stream(queue, 0), place, place) == 0 then return end
  note[3], note[4] = max(note[3], op[4]), op[5]
  if op[3] == FAILED then move(id, note) else save_note(id, note) end
end

-- {after this place, most events, most bytes, leave, for how long}. The state is 0 if the caller does not
-- hold the queue, 1 if it does, and 2 if it must forget what it has fetched.
orders[SYNC] = function(op, queue)
  close_if_empty(queue, 0)
  local held = load_lease(queue)
  if not held or held[1] ~= caller then return answer({SYNC, 0}, queue) end
  if op[5] == 1 then
    call('HDEL', leases, queue)
    wake(queue, op[6])
    return answer({SYNC, 0}, queue)
  end
  lease(queue)
  answer({SYNC, 1 + held[2]}, queue)
  local key, from, bytes = stream(queue, 0), whole(op[2]) .. '-1', op[4]
  for _ = 1, held[2] == 0 and op[3] or 0 do
    local entry = bytes > 0 and room > 0 and call('XRANGE', key, from, '+', 'COUNT', 1)[1]
    if not entry then break end
    local place, id, parcel = tonumber(entry[1]:match('^(%d+)%-0$') or 2 ^ 53), entry[2][1], entry[2][2]
    local note = load_note(id) or {0, 0, 0, 0, place, 0, queue = queue}
    if place < 2 ^ 53 and id:find('^' .. ID .. '$') and note.queue == queue and note[5] == place and note[6] == 0 then
      from, bytes, room = whole(place) .. '-1', bytes - #parcel, room - #parcel
      answer({EVENT, place, note[3]}, queue, id, parcel)
    else
      call('XDEL', key, entry[1])
    end
  end
end

-- {most queues}
orders[CLAIM] = function(op)
  for _, queue in ipairs(oldest(due, whole(now), 0, op[2])) do
    if queue:find('^' .. QUEUE .. '$') then
      lease(queue)
      answer({CLAIM}, queue)
    else
      call('ZREM', due, queue)
    end
  end
end

-- {keep}
orders[TOTALS] = function(op, limit)
  local state, deferred, failed = load_limit(limit), count(limit)
  if deferred + failed > 0 and state[2] ~= op[2] then
    state[2] = op[2]
    save_limit(limit, state)
  end
  local first = oldest(index(limit, 0), '+inf', 0, 1)[1]
  local age = first and max(now - tonumber(call('ZSCORE', index(limit, 0), first)), 0)
  answer({TOTALS, deferred, failed, state[1], age}, limit)
end

local function unsettle(note)
  local held = note[6] == 0 and load_lease(note.queue)
  if held then call('HSET', leases, note.queue, pack({held[1], 1})) end
end

-- A deferred event whose queue is never due would lie there until it expired.
local function mend(id)
  local note = load_note(id)
  if not note or note[6] == 1 or call('ZSCORE', due, note.queue) then return end
  if call('XLEN', stream(note.queue, 0)) > 0 then return call('ZADD', due, whole(now), note.queue) end
  remove(id, note)
  put(id, note, '', 0)
end

-- Names the events that have outlived `keep`. They go only when the caller has reported them.
orders[SWEEP] = function()
  local names = call('HKEYS', limits)
  table.sort(names)
  for _, limit in ipairs(names) do
    for _, id in ipairs(oldest(index(limit, 0), '+inf', 0, MEND_LENGTH)) do mend(id) end
    local state, deferred, failed = load_limit(limit), count(limit)
    if deferred + failed == 0 then
      call('HDEL', limits, limit)
    elseif state[2] > 0 and (state[4] == caller or state[5] <= now) then
      for kind = 0, 1 do
        for _, id in ipairs(oldest(index(limit, kind), whole(now - state[2]), 0, SWEEP_LENGTH)) do
          local note = load_note(id)
          if note then unsettle(note) else call('ZREM', index(limit, kind), id) end
          answer({SWEEP, 0, 0, note and note[3], note and note[4], kind}, note and note.queue or limit, id, note and note.label)
          state[4], state[5] = caller, now + LEASE
        end
      end
      if state[5] == now + LEASE then save_limit(limit, state) end
    end
  end
end

-- {tag, how many to skip, most events, 1 to leave deferred ones out or 2 for failed ones}. Failed ones come first.
orders[LIST] = function(op, limit)
  local skip, left, deferred, failed = op[3], op[4], count(limit)
  for kind = 1, 0, -1 do
    if op[5] ~= kind + 1 then
      local ids = oldest(index(limit, kind), '+inf', skip, left)
      for _, id in ipairs(ids) do describe(LIST, op[2], id) end
      skip, left = max(skip - (kind == 1 and failed or 0), 0), left - #ids
    end
  end
  answer({FOUND, op[2], deferred, failed})
end

local function on_event(act)
  return function(op, limit, id)
    local note = load_note(id)
    local found = note and limit_of(note.queue) == limit
    if found then act(id, note) end
    answer({FOUND, op[2], found and 1 or 0})
  end
end

-- {tag}
orders[RETRY] = on_event(function(id, note)
  if note[6] == 0 then return wake(note.queue, 0) end
  note[3] = 0
  move(id, note)
end)

-- {tag}
orders[DROP] = on_event(function(id, note)
  unsettle(note)
  remove(id, note)
end)

-- {wait}
orders[WAKE] = function(op, queue) wake(queue, op[2]) end

for i = 2, #ARGV, 5 do
  local op = read(ARGV[i], #ARGV[i] / 8)
  orders[op[1]](op, unpack(ARGV, i + 1, i + 4))
end

-- A long reply may be cut on its way; see remainder.rs. Its copy goes to no replica and no file.
local reply = table.concat(rows)
if #reply > LONG_REPLY then
  redis.set_repl(redis.REPL_NONE)
  call('SET', prefix .. 'reply:' .. whole(caller), pack({serial}) .. reply, 'PX', 10000)
end
return reply
