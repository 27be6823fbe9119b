"""Records in Redis or Valkey, which replicas share.

Every operation is one script, so it is atomic, and it is never retried. Redis expires the records
itself, by its own clock; a sorted set and a hash keep their order and sizes for the size bound.
"""

import math
import re
from typing import Any

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript

from proxy.core.errors import ConfigError
from proxy.store.records import VERSION, StoreFault, wrong_version

PREFIX = "llm-edge-proxy:"

# Each script returns the format version that it found, then its result.
PRELUDE = f"""
local meta, expiries, sizes, record = unpack(KEYS)
local version = redis.call('HGET', meta, 'version') or '{VERSION}'
if version ~= '{VERSION}' then return {{version, false}} end

local function forget(name)
    local size = redis.call('HGET', sizes, name)
    redis.call('ZREM', expiries, name)
    if size then
        redis.call('HDEL', sizes, name)
        redis.call('HINCRBY', meta, 'size', '-' .. size)
    end
end
"""

WRITE = """
local value, size, ttl, capacity = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])
-- First, because a full server refuses only a script's first write.
redis.call('SET', record, value, 'PX', ttl)
redis.call('HSET', meta, 'version', version)
forget(record)

local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000
for _, name in ipairs(redis.call('ZRANGEBYSCORE', expiries, 0, now - 1, 'LIMIT', 0, 256)) do
    redis.call('DEL', name)
    forget(name)
end

local evicted = 0
redis.call('HINCRBY', meta, 'size', size)
while tonumber(redis.call('HGET', meta, 'size')) > capacity do
    local oldest = redis.call('ZRANGE', expiries, 0, 0)[1]
    if not oldest then
        -- The server's own eviction took the index: count afresh.
        redis.call('DEL', sizes)
        redis.call('HSET', meta, 'size', size)
        break
    end
    evicted = evicted + redis.call('DEL', oldest)
    forget(oldest)
end
redis.call('ZADD', expiries, now + ttl, record)
redis.call('HSET', sizes, record, size)
return {version, evicted}
"""

READ = """
local value = redis.call('GET', record)
if value and ARGV[1] == '1' then
    redis.call('DEL', record)
    forget(record)
end
return {version, value}
"""


class RedisDatabase:
    def __init__(self, url: str) -> None:
        try:
            pool = BlockingConnectionPool.from_url(
                re.sub("(?i)^valkey", "redis", url),
                max_connections=16,
                protocol=2,
                retry=Retry(NoBackoff(), 0),
                # `Store` sets one deadline for the whole operation.
                timeout=None,
                socket_timeout=None,
                socket_connect_timeout=None,
            )
            pool.connection_class(**pool.connection_kwargs)  # Checks the options; no I/O.
        except (ValueError, TypeError, exceptions.RedisError):
            raise ConfigError("store.url has an option that redis-py does not accept") from None
        self._password: str | None = pool.connection_kwargs.get("password")
        self._redis = Redis.from_pool(pool)
        self._write = self._redis.register_script(PRELUDE + WRITE)
        self._read = self._redis.register_script(PRELUDE + READ)

    async def write(self, name: str, value: bytes, size: int, ttl: float, capacity: int) -> int:
        return int(await self._call(self._write, name, value, size, math.ceil(ttl * 1e3), capacity))

    async def read(self, name: str, delete: bool) -> bytes | None:
        value: bytes | None = await self._call(self._read, name, int(delete))
        return value

    async def aclose(self) -> None:
        await self._redis.aclose()

    async def _call(self, script: AsyncScript, name: str, *arguments: bytes | int) -> Any:
        keys = [PREFIX + key for key in ("meta", "expiries", "sizes", name)]
        try:
            version, result = await script(keys, arguments)
        except (exceptions.RedisError, OSError) as error:
            # A server that does not know a command repeats its arguments, even those of AUTH.
            detail = str(error).partition(", with args")[0]
            if self._password:
                detail = detail.replace(self._password, "***")
            raise StoreFault(_state(error), detail) from None
        if version != b"%d" % VERSION:
            raise wrong_version(version.decode(errors="replace"))
        return result


def _state(error: Exception) -> str:
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return "refused the proxy's credentials"
    if isinstance(error, exceptions.OutOfMemoryError):
        return "is full: its server has reached maxmemory"
    if isinstance(error, exceptions.ResponseError):
        return "refused the operation"
    return "cannot be reached"
