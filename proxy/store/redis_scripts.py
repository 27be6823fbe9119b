"""The layout of a Redis store, and the scripts that keep it.

Beside a string for each record and each link, there are these keys:

    meta                    the format's version, the whole size, and that of the protected records
    expiries                the records, by expiry
    sizes                   the size of each record and link
    entries                 JSON for each: its owner and the link that it points at
    shares:<class>          the owners, by size; class 1 is the protected records, and 0 the rest
    queue:<class>:<owner>   an owner's records, by expiry

Each script returns the format version that it found, then its result.
"""

from proxy.store.database import OVERHEAD, SWEEP, VERSION

_PRELUDE = f"""
local meta, expiries, sizes, record = unpack(KEYS, 1, 4)
local prefix = meta:sub(1, -#'meta' - 1)
local entries = prefix .. 'entries'
local stamp = redis.call('HGET', meta, 'version')
local version = stamp or '{VERSION}'
if version ~= '1' and version ~= '{VERSION}' then return {{version, false}} end
local OVERHEAD, SWEEP = {OVERHEAD}, {SWEEP}
"""

_INDEX = """
local total
local function shares(class) return prefix .. 'shares:' .. class end
local function queue(class, owner) return prefix .. 'queue:' .. class .. ':' .. owner end
local function sum(field) return tonumber(redis.call('HGET', meta, field)) or 0 end
local function save(name, entry) redis.call('HSET', entries, name, cjson.encode(entry)) end

local function load(name)
    local entry = redis.call('HGET', entries, name)
    return entry and cjson.decode(entry)
end

local function count(entry, size)
    total = redis.call('HINCRBY', meta, 'size', size)
    if entry.class == 1 then redis.call('HINCRBY', meta, 'protected', size) end
    if tonumber(redis.call('ZINCRBY', shares(entry.class), size, entry.owner)) <= 0 then
        redis.call('ZREM', shares(entry.class), entry.owner)
    end
end

local function enter(name, entry, size)
    save(name, entry)
    redis.call('HSET', sizes, name, size)
    count(entry, size)
end

local function strike(name, entry)
    local size = redis.call('HGET', sizes, name)
    if size then count(entry, -size) end
    redis.call('HDEL', sizes, name)
    redis.call('HDEL', entries, name)
end

-- Takes a record out of the index, and deletes the links that only it held. Returns how many went.
local function forget(name)
    -- Version 1 did not note a record's owner, so all of its records have the same one.
    local entry, gone = load(name) or {class = 0, owner = ''}, 1
    redis.call('ZREM', expiries, name)
    redis.call('ZREM', queue(entry.class, entry.owner), name)
    strike(name, entry)
    while entry.link do
        name, entry = entry.link, load(entry.link)
        if not entry then break end
        entry.holders = entry.holders - 1
        if entry.holders > 0 then
            save(name, entry)
            break
        end
        redis.call('DEL', name)
        strike(name, entry)
        gone = gone + 1
    end
    return gone
end

local function migrate()
    if version == '1' then
        version = '2'
        redis.call('ZUNIONSTORE', queue(0, ''), 1, expiries)
        if sum('size') > 0 then redis.call('ZADD', shares(0), sum('size'), '') end
        local cursor, approvals = '0', prefix .. 'approval:*'
        repeat
            local page = redis.call('ZSCAN', expiries, cursor, 'MATCH', approvals, 'COUNT', 10000)
            for at = 1, #page[2], 2 do
                local name = page[2][at]
                local size = redis.call('HGET', sizes, name)
                if size and redis.call('ZREM', queue(0, ''), name) == 1 then
                    count({class = 0, owner = ''}, -size)
                    enter(name, {class = 1, owner = ''}, size)
                    redis.call('ZADD', queue(1, ''), page[2][at + 1], name)
                end
            end
            cursor = page[1]
        until cursor == '0'
    end
    if stamp ~= version then redis.call('HSET', meta, 'version', version) end
end

-- A former primary may lack a record. It gives itself away by refusing this empty write.
local function refusal(missing)
    local reply = redis.pcall('DEL', missing)
    return type(reply) == 'table' and reply.err:find('^READONLY') and reply
end
"""

# The arguments are the terms, a value for the record and for each link, and any expected value.
# The result is the number of records evicted, nil for a conflict, or minus a size that cannot fit.
_WRITE = """
local owner, class, ttl, capacity, needed, base = ARGV[1]:match('(%x+) (%d) (%d+) (%d+) (%d+) (.*)')
local value, expected = ARGV[2], ARGV[#KEYS - 1]
class, capacity = tonumber(class), tonumber(capacity)
if expected and expected ~= (redis.call('GET', record) or '') then
    return {version, false}
end
local tip, reach = nil, 0
if base ~= '' then
    local entry = load(base)
    if not entry or entry.owner ~= owner or redis.call('EXISTS', base) == 0 then
        return {version, false}
    end
    tip, reach = base, entry.reach
end
if reach + needed > capacity then return {version, -(reach + needed)} end

-- First, because a full server refuses only a script's first write.
redis.call('SET', record, value, 'PX', ttl)
migrate()
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

-- Links expire too, or an idle server would keep them for ever. Their time is rounded up, so that
-- most writes need not renew a whole chain.
local step = math.ceil(ttl / 32)
local ends = math.ceil((now + ttl + 1) / step) * step
local name = tip
while name do
    local entry = load(name)
    if not entry then break end
    local renewed = entry.ends < ends
    if name == tip then entry.holders = entry.holders + 1 end
    if renewed then
        entry.ends = ends
        redis.call('PEXPIREAT', name, ends)
    end
    save(name, entry)
    name = renewed and entry.link
end
for at = 5, #KEYS do
    local name, link = KEYS[at], ARGV[at - 2]
    reach = reach + #link + OVERHEAD
    redis.call('SET', name, link)
    redis.call('PEXPIREAT', name, ends)
    local entry = {class = 0, owner = owner, link = tip, holders = 1, reach = reach, ends = ends}
    enter(name, entry, #link + OVERHEAD)
    tip = name
end
if redis.call('HEXISTS', sizes, record) == 1 then forget(record) end
enter(record, {class = class, owner = owner, link = tip}, #value + OVERHEAD)

local swept = 0
for _, name in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, now - 1, 'LIMIT', 0, SWEEP)) do
    redis.call('DEL', name)
    swept = swept + forget(name)
    if swept >= SWEEP then break end
end

local function victim(class)
    for place = 0, redis.call('ZCARD', shares(class)) - 1 do
        local largest = redis.call('ZREVRANGE', shares(class), place, place)[1]
        local name = redis.call('ZPOPMIN', queue(class, largest))[1]
        if name then return name end
    end
end

local evicted = 0
while total > capacity do
    local first = sum('protected') > capacity / 2 and 1 or 0
    local name = redis.call('ZRANGEBYSCORE', expiries, 0, now - 1, 'LIMIT', 0, 1)[1]
        or victim(first) or victim(1 - first)
    if not name then
        -- The server's own eviction took a part of the index: count afresh.
        redis.call('DEL', sizes, shares(0), shares(1))
        redis.call('HDEL', meta, 'size', 'protected')
        enter(record, load(record), #value + OVERHEAD)
        break
    end
    evicted = evicted + redis.call('DEL', name)
    forget(name)
end
local expiry = string.format('%.3f', now + ttl)
redis.call('ZADD', expiries, expiry, record)
redis.call('ZADD', queue(class, owner), expiry, record)
return {version, evicted}
"""

_READ = """
local values, missing = {}, nil
for at = 4, #KEYS do
    local value = redis.call('GET', KEYS[at])
    values[at - 3] = value
    if not value then
        missing = KEYS[at]
    elseif ARGV[1] == '1' then
        redis.call('DEL', KEYS[at])
        migrate()
        forget(KEYS[at])
    end
end
return missing and refusal(missing) or {version, values}
"""

# The result is the record, and then its links' names and values, the newest first.
_READ_CHAIN = """
local found = {redis.call('GET', record)}
if not found[1] then return refusal(record) or {version, false} end
local name = (load(record) or {}).link
while name do
    local entry, value = load(name), redis.call('GET', name)
    if not (entry and value) then return {version, false} end
    found[#found + 1] = name
    found[#found + 1] = value
    name = entry.link
end
return {version, found}
"""

WRITE, READ, READ_CHAIN = (_PRELUDE + _INDEX + body for body in (_WRITE, _READ, _READ_CHAIN))
IS_OLDER = _PRELUDE + "return {version, version == '1'}"
