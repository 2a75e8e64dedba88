-- Every operation on the store, each atomic and, but for a charge that adds, safe to repeat. ARGV has
-- its name, the generation that the gateway believes in, and its arguments. No key has an expiry of
-- Redis's own.

-- meta     hash: format, key_id, generation, server, began, number, began_empty, restored, fencing_number,
--          and "instance:REPLICA" for the process that has that name
-- log      entries by their numbers;  log_expiry  the same by when they may go
-- tasks    hash of what never changes;  states  hash of what does
-- tags     "TAG:ID", with the empty tag for all;  due  ids by when the sweeper must look
-- values   hash by "SHELF:KEY";  names  those names in order;  expiry  by when they may go
--          `values` also has "guarded_writes", which counts the writes that must not be lost unseen
-- replicas names by when each was last heard
-- charges  hash of "TENANT PRINCIPAL BYTES";  charge_expiry  their names by when they end
-- sums     hash of the bytes of each tenant and principal, and of "total"
local meta, log, log_expiry, tasks, states, tags, due, values, names, expiry, replicas,
  charges, charge_expiry, sums = unpack(KEYS)
local call = redis.call
local operations = {}

-- Lua would write a large number with an exponent.
local function whole(number)
  return string.format('%.0f', number)
end

local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function number()
  return tonumber(call('HGET', meta, 'number')) or 0
end

local function next_number()
  local own = call('HINCRBY', meta, 'number', 1)
  redis.pcall('PUBLISH', log, '')
  return own
end

-- `tags` and `names` both hold "GROUP:MEMBER" in order.
local function members(key, group, after, limit)
  return call('ZRANGEBYLEX', key, '(' .. group .. ':' .. after, '(' .. group .. ';', 'LIMIT', 0, limit)
end

local function count(key, group)
  return call('ZLEXCOUNT', key, '(' .. group .. ':', '(' .. group .. ';')
end

local function tag_entries(fixed, id)
  local task = cjson.decode(fixed)
  local entries = { ':' .. id, task.owner .. ':' .. id, task.server_key .. ':' .. id }
  for _, tag in ipairs(task.tags) do table.insert(entries, tag .. ':' .. id) end
  return entries
end

-- The same for a task whose record is damaged. This looks at every entry.
local function found_tag_entries(id)
  local cursor, entries = '0', { ':' .. id }
  repeat
    local page = call('ZSCAN', tags, cursor, 'MATCH', '*:' .. id, 'COUNT', 10000)
    for at = 1, #page[2], 2 do table.insert(entries, page[2][at]) end
    cursor = page[1]
  until cursor == '0'
  return entries
end

local function read_tasks(ids)
  local found = {}
  for index, id in ipairs(ids) do
    id = id:match('[^:]*$')
    found[index] = { id, call('HGET', tasks, id) or '', call('HGET', states, id) or '' }
  end
  return found
end

local function set_expiry(key, member, expires_at)
  if expires_at == '' then call('ZREM', key, member) else call('ZADD', key, expires_at, member) end
end

local function guarded()
  return tonumber(call('HGET', values, 'guarded_writes')) or 0
end

-- Another server, or a log shorter than a gateway has seen, may have lost writes. That begins a new
-- generation, whose numbers start above all earlier ones.
function operations.join(format, key_id, server, seen, fresh)
  local own = call('HMGET', meta, 'format', 'key_id', 'server', 'generation')
  if own[1] and own[1] ~= format then return redis.error_reply('FORMAT ' .. own[1]) end
  if own[2] and own[2] ~= key_id then return redis.error_reply('SECRET ' .. own[2]) end
  if own[3] == server and number() >= tonumber(seen) then return own[4] end
  local first = whole(math.max(number(), tonumber(seen), now() * 1000) + 1)
  call('HSET', meta, 'format', format, 'key_id', key_id, 'server', server, 'generation', fresh,
    'began', whole(now()), 'number', first)
  call('HSET', meta, 'began_empty', own[1] and 0 or 1)
  call('DEL', replicas)
  return fresh
end

-- A write, so that a server which takes none is not taken for healthy.
function operations.beat(replica, gone_after, instance)
  local holder = call('HGET', meta, 'instance:' .. replica)
  if holder and holder ~= instance then return redis.error_reply('TAKEN its name') end
  call('HINCRBY', meta, 'writes', 1)
  local time = now()
  if replica ~= '' then call('ZADD', replicas, whole(time), replica) end
  for _, gone in ipairs(call('ZRANGEBYSCORE', replicas, '-inf', whole(time - gone_after))) do
    call('HDEL', meta, 'instance:' .. gone)
  end
  call('ZREMRANGEBYSCORE', replicas, '-inf', whole(time - gone_after))
  call('ZREMRANGEBYSCORE', replicas, whole(time + gone_after), '+inf')
  return { time, time - call('HGET', meta, 'began'), number(), guarded(), call('ZRANGE', replicas, 0, -1) }
end

-- When another process last beat under this name.
function operations.last_beat(replica, instance)
  return call('HGET', meta, 'instance:' .. replica) ~= instance and call('ZSCORE', replicas, replica)
end

function operations.take_name(replica, instance)
  if call('HGET', meta, 'instance:' .. replica) ~= instance then call('HSET', meta, 'instance:' .. replica, instance) end
end

-- Stores `loss` if fewer guarded writes are here than a gateway has `seen`, or if one is back from
-- a generation of which nothing was left. Returns their count, and whether it did.
function operations.check_guarded(seen, has_moved, is_back, name, loss)
  local was_emptied = is_back == '1' and call('HGET', meta, 'began_empty') == '1'
  local lost = has_moved == '1' or was_emptied or guarded() < tonumber(seen)
  if lost then
    operations.put(name, loss, '')
    call('HSET', meta, 'began_empty', 0)
  end
  local holds_any = lost or count(names, 'reads') + count(names, 'approvals') > 0
  local own = math.max(guarded(), tonumber(seen), holds_any and 1 or 0)
  if own > guarded() then call('HSET', values, 'guarded_writes', whole(own)) end
  return { own, lost and 1 or 0 }
end

function operations.touch()
  call('HINCRBY', meta, 'writes', 1)
end

function operations.confirm(id)
  return { number(), call('HGET', states, id) }
end

-- Fencing numbers keep up with the clock, so that they go on rising after writes were lost.
function operations.confirm_running(commit, ...)
  for _, id in ipairs({ ... }) do
    local state = call('HGET', states, id)
    local status = state and cjson.decode(state).status
    if status == 'cancelled' then return { number(), status, false } end
    local runs = status == 'working' or (not state and call('HEXISTS', values, 'calls:' .. id) == 1)
    if not runs then return { number(), 'ended', false } end
  end
  if commit ~= '1' then return { number(), 'running', false } end
  local own = math.max((tonumber(call('HGET', meta, 'fencing_number')) or 0) + 1, now() * 1000)
  call('HSET', meta, 'fencing_number', whole(own))
  return { number(), 'running', own }
end

function operations.append(entry, expires_at)
  local known = call('ZSCORE', log, entry)
  if known then return tonumber(known) end
  local own = next_number()
  call('ZADD', log, whole(own), entry)
  set_expiry(log_expiry, entry, expires_at)
  return own
end

-- Takes number, expiry and entry, again and again. Whoever read past them must read anew.
function operations.restore(...)
  local given, added = { ... }, 0
  for at = 1, #given, 3 do
    if call('ZADD', log, 'NX', given[at], given[at + 2]) == 1 then
      set_expiry(log_expiry, given[at + 2], given[at + 1])
      added = added + 1
    end
  end
  if added > 0 then call('HSET', meta, 'restored', whole(next_number())) end
  return added
end

function operations.log_after(after, limit, continued)
  if continued == '' and tonumber(after) < (tonumber(call('HGET', meta, 'restored')) or 0) then after = 0 end
  -- Logs from before they were shared may have the same numbers, and those stay in one page.
  local edge = call('ZRANGEBYSCORE', log, '(' .. after, '+inf', 'WITHSCORES', 'LIMIT', limit - 1, 1)[2]
  local page, entries = call('ZRANGEBYSCORE', log, '(' .. after, edge or '+inf', 'WITHSCORES'), {}
  for at = 1, #page, 2 do
    table.insert(entries, { tonumber(page[at + 1]), tonumber(call('ZSCORE', log_expiry, page[at])) or false, page[at] })
  end
  return { number(), entries }
end

function operations.remove_task(id)
  local fixed = call('HGET', tasks, id)
  if not (fixed or call('ZSCORE', due, id)) then return end
  local is_whole, entries = pcall(tag_entries, fixed, id)
  call('ZREM', tags, unpack(is_whole and entries or found_tag_entries(id)))
  call('ZREM', due, id)
  call('HDEL', tasks, id)
  call('HDEL', states, id)
end

function operations.insert_task(id, fixed, state, due_at)
  local task = cjson.decode(fixed)
  if call('HSETNX', tasks, id, fixed) == 1 then
    for _, old in ipairs(members(tags, task.server_key, '', -1)) do operations.remove_task(old:match('[^:]*$')) end
    for _, entry in ipairs(tag_entries(fixed, id)) do call('ZADD', tags, 0, entry) end
    call('HSET', states, id, state)
    call('ZADD', due, due_at, id)
  end
  return { call('HGET', states, id), count(tags, task.owner) }
end

-- Returns the state as it now is, which is `new` only if it was `old`.
function operations.swap_state(id, old, new, due_at)
  local state = call('HGET', states, id)
  if state ~= old then return state end
  call('HSET', states, id, new)
  call('ZADD', due, due_at, id)
  return new
end

function operations.task(id)
  return call('HEXISTS', tasks, id) == 1 and read_tasks({ id }) or {}
end

function operations.tasks(tag, after, limit)
  return read_tasks(members(tags, tag, after, limit))
end

-- It counts and skips, since operators' ACLs may allow no command that reads backwards by name.
function operations.tasks_before(tag, before, limit)
  local first, last = '(' .. tag .. ':', '(' .. tag .. (before == '' and ';' or ':' .. before)
  local skipped = math.max(call('ZLEXCOUNT', tags, first, last) - tonumber(limit), 0)
  return read_tasks(call('ZRANGEBYLEX', tags, first, last, 'LIMIT', whole(skipped), limit))
end

function operations.due_tasks(time, limit)
  return read_tasks(call('ZRANGEBYSCORE', due, '-inf', whole(math.min(tonumber(time), now())), 'LIMIT', 0, limit))
end

function operations.count_tasks(owner)
  return count(tags, owner)
end

function operations.put(name, value, expires_at)
  call('HSET', values, name, value)
  call('ZADD', names, 0, name)
  set_expiry(expiry, name, expires_at)
end

-- Takes names with their values as JSON, since there may be too many to unpack. The first is the guard.
function operations.put_all(json)
  local all = cjson.decode(json)
  local guard = call('HGET', values, all[1][1])
  if guard then return guard == all[1][2] and 1 or 0 end
  for _, pair in ipairs(all) do operations.put(pair[1], pair[2], '') end
  return 1
end

function operations.swap(name, old, new, expires_at)
  if (call('HGET', values, name) or '') ~= old then return 0 end
  operations.put(name, new, expires_at)
  return 1
end

function operations.swap_guarded(...)
  return operations.swap(...) == 1 and call('HINCRBY', values, 'guarded_writes', 1)
end

function operations.get(name)
  return call('HGET', values, name)
end

function operations.delete(name)
  call('ZREM', names, name)
  call('ZREM', expiry, name)
  call('HDEL', values, name)
end

function operations.shelf(shelf, after, limit)
  local found = {}
  for index, name in ipairs(members(names, shelf, after, limit)) do
    found[index] = { name:sub(#shelf + 2), call('HGET', values, name) }
  end
  return found
end

function operations.count_shelf(shelf)
  return count(names, shelf)
end

function operations.claim(name, time)
  if (tonumber(call('ZSCORE', expiry, name)) or 0) > now() then return 0 end
  operations.put(name, '', whole(now() + time))
  return 1
end

local function add_to_sums(holder, step)
  for party in ('total ' .. holder):gmatch('%S+') do
    if call('HINCRBY', sums, party, whole(step)) <= 0 then call('HDEL', sums, party) end
  end
end

-- Returns the bytes that it had.
local function end_charge(name)
  local holder, bytes = (call('HGET', charges, name) or ''):match('(.+) (%d+)')
  call('ZREM', charge_expiry, name)
  call('HDEL', charges, name)
  if holder then add_to_sums(holder, -bytes) end
  return tonumber(bytes) or 0
end

-- Takes name, holder, bytes, expiry and whether it adds, again and again. No holder ends a charge.
function operations.charge(...)
  local given = { ... }
  for at = 1, #given, 5 do
    local name, holder, bytes, expires_at, adds = unpack(given, at, at + 4)
    bytes = bytes + end_charge(name) * adds
    if holder ~= '' then
      call('HSET', charges, name, holder .. ' ' .. whole(bytes))
      call('ZADD', charge_expiry, expires_at, name)
      add_to_sums(holder, bytes)
    end
  end
end

function operations.usage(tenant, principal)
  local found = call('HMGET', sums, 'total', tenant, principal)
  return { found[1] or 0, found[2] or 0, found[3] or 0 }
end

-- By the earlier of two clocks. Returns whether more may be left.
function operations.purge(time, limit)
  local before = '(' .. whole(math.min(tonumber(time), now()))
  local entries = call('ZRANGEBYSCORE', log_expiry, '-inf', before, 'LIMIT', 0, limit)
  for _, entry in ipairs(entries) do
    call('ZREM', log, entry)
    call('ZREM', log_expiry, entry)
  end
  local expired = call('ZRANGEBYSCORE', expiry, '-inf', before, 'LIMIT', 0, limit)
  for _, name in ipairs(expired) do operations.delete(name) end
  local ended = call('ZRANGEBYSCORE', charge_expiry, '-inf', before, 'LIMIT', 0, limit)
  for _, name in ipairs(ended) do end_charge(name) end
  return math.max(#entries, #expired, #ended) == tonumber(limit) and 1 or 0
end

if ARGV[1] ~= 'join' and call('HGET', meta, 'generation') ~= ARGV[2] then
  return redis.error_reply('GENERATION its data was lost or replaced')
end
return operations[ARGV[1]](unpack(ARGV, 3))
