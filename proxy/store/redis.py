"""Records in Redis or Valkey, which replicas share.

Every operation is one script, so it is atomic. It is sent again only if the server refused it
before it wrote anything. Redis expires the records itself, by its own clock; a sorted set and a
hash keep their order and sizes for the size bound.

A cluster runs a script only if all its keys are in one slot, so there the keys have another prefix.
"""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript

from proxy.core.errors import ConfigError
from proxy.store.records import TURNS, VERSION, StoreFault, wrong_version

T = TypeVar("T")

PREFIX = "llm-edge-proxy:"
CLUSTER_PREFIX = "{llm-edge-proxy}:"

# Each script returns the format version that it found, then its result.
PRELUDE = f"""
local meta, expiries, sizes, record = unpack(KEYS, 1, 4)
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
local values, missing = {}, nil
for at = 4, #KEYS do
    local value = redis.call('GET', KEYS[at])
    values[at - 3] = value
    if not value then
        missing = KEYS[at]
    elseif ARGV[1] == '1' then
        redis.call('DEL', KEYS[at])
        forget(KEYS[at])
    end
end
if missing then
    -- A former primary may lack the record. It gives itself away by refusing this empty write.
    local reply = redis.pcall('DEL', missing)
    if type(reply) == 'table' and reply.err:find('^READONLY') then return reply end
end
return {version, values}
"""

# `Store` sets one deadline for the whole operation.
_OPTIONS: dict[str, Any] = {"protocol": 2, "socket_timeout": None, "socket_connect_timeout": None}


class RedisDatabase:
    def __init__(self, url: str) -> None:
        self._url = re.sub("(?i)^valkey", "redis", url)
        try:
            pool = BlockingConnectionPool.from_url(
                self._url,
                max_connections=TURNS,
                # After a failover the old primary keeps its connections. A retry connects afresh.
                retry=Retry(NoBackoff(), 1, (exceptions.ReadOnlyError,)),
                timeout=None,
                **_OPTIONS,
            )
            pool.connection_class(**pool.connection_kwargs)  # Checks the options; no I/O.
        except (ValueError, TypeError, exceptions.RedisError):
            raise ConfigError("store.url has an option that redis-py does not accept") from None
        self._password: str | None = pool.connection_kwargs.get("password")
        self._server = Redis.from_pool(pool)
        self._cluster: RedisCluster | None = None
        self._turns = asyncio.Semaphore(pool.max_connections)  # A cluster's pools do not wait.
        self._prefix = PREFIX
        self._write = self._server.register_script(PRELUDE + WRITE)
        self._read = self._server.register_script(PRELUDE + READ)

    async def write(self, name: str, value: bytes, size: int, ttl: float, capacity: int) -> int:
        millis = math.ceil(ttl * 1e3)
        evicted = await self._script(self._write, [name], value, size, millis, capacity)
        await self._read_inherited([name], delete=True)
        return int(evicted)

    async def read(self, name: str, delete: bool) -> bytes | None:
        return (await self.read_many([name], delete))[0]

    async def read_many(self, names: Sequence[str], delete: bool = False) -> list[bytes | None]:
        found = dict(zip(names, await self._script(self._read, names, int(delete)), strict=True))
        found |= await self._read_inherited([x for x in found if found[x] is None], delete)
        return [found[name] for name in names]

    async def aclose(self) -> None:
        await self._server.aclose()
        if self._cluster is not None:
            await self._cluster.aclose()

    async def _read_inherited(self, names: list[str], delete: bool) -> dict[str, bytes | None]:
        """A cluster that was made from a single server has its records under the plain prefix."""
        if self._prefix == PREFIX or not names:
            return {}

        def read(to: Any) -> Any:
            pipeline = to.pipeline(transaction=False)
            for name in names:
                pipeline.execute_command("GETDEL" if delete else "GET", PREFIX + name)
            return pipeline.execute()

        return dict(zip(names, await self.send(read), strict=True))

    async def _script(self, script: AsyncScript, names: Sequence[str], *args: bytes | int) -> Any:
        keys = "meta", "expiries", "sizes", *names
        version, result = await self.send(
            lambda to: script([self._prefix + key for key in keys], args, to)
        )
        if version != b"%d" % VERSION:
            raise wrong_version(version.decode(errors="replace"))
        return result

    async def send(self, command: Callable[[Any], Awaitable[T]]) -> T:
        """Give `command` the client. It may be called again, with a cluster's."""
        try:
            async with self._turns:
                return await self._route(command)
        except (exceptions.RedisError, exceptions.RedisClusterException, OSError) as error:
            # A server that does not know a command repeats its arguments, even those of AUTH.
            detail = str(error).partition(", with args")[0]
            if self._password:
                detail = detail.replace(self._password, "***")
            raise StoreFault(_state(error), detail) from None

    async def _route(self, command: Callable[[Any], Awaitable[T]]) -> T:
        """A cluster is known by its refusals. Its nodes' own addresses, which may be out of reach,
        are used only once the one in the URL has pointed to another."""
        if self._cluster is None:
            try:
                try:
                    return await command(self._server)
                except exceptions.ClusterCrossSlotError:
                    self._prefix = CLUSTER_PREFIX
                    return await command(self._server)
            except exceptions.AskError:  # MOVED is one too.
                if self._cluster is None:
                    self._cluster = RedisCluster.from_url(
                        self._url, retry=Retry(NoBackoff(), 0), **_OPTIONS
                    )
        return await command(self._cluster)


def _state(error: Exception) -> str:
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return "refused the proxy's credentials"
    if isinstance(error, exceptions.OutOfMemoryError):
        return "is full: its server has reached maxmemory"
    if isinstance(error, exceptions.ReadOnlyError):
        return "is read-only: its address leads to a replica"
    if isinstance(error, exceptions.ResponseError):
        return "refused the operation"
    return "cannot be reached"
