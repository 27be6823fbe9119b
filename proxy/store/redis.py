"""Records in Redis or Valkey, which replicas share.

Every operation is one script, so it is atomic. It is sent again only if the server refused it
before it wrote anything. Redis expires the records itself, by its own clock.

A cluster runs a script only if all its keys are in one slot, so there the keys have another prefix.
"""

import asyncio
import json
import math
import re
import secrets
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript

from proxy.core.errors import ConfigError
from proxy.store import redis_scripts
from proxy.store.database import (
    TURNS,
    VERSION,
    Chain,
    Link,
    StoreFault,
    Write,
    too_large,
    wrong_version,
)

T = TypeVar("T")

PREFIX = "llm-edge-proxy:"
CLUSTER_PREFIX = "{llm-edge-proxy}:"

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
        self._write = self._server.register_script(redis_scripts.WRITE)
        self._read = self._server.register_script(redis_scripts.READ)
        self._read_chain = self._server.register_script(redis_scripts.READ_CHAIN)
        self._is_older = self._server.register_script(redis_scripts.IS_OLDER)

    async def write(self, write: Write, capacity: int) -> int | None:
        # In one argument, since each costs the client more than the server's work on it.
        terms = f"{write.owner} {write.protected:d} {math.ceil(write.ttl * 1e3)} {capacity}"
        names = [write.name]
        args: list[bytes | str] = [f"{terms} {write.size} {write.base or ''}", write.value]
        for link in write.links:
            names.append(link.name)
            args.append(link.value)
        if write.expected is not None:
            args.append(write.expected)
        evicted: int | None = await self._script(self._write, names, *args)
        if evicted is not None:
            if evicted < 0:
                raise too_large(-evicted)
            await self._read_inherited([write.name], delete=True)
        return evicted

    async def read(self, name: str, delete: bool) -> bytes | None:
        return (await self.read_many([name], delete))[0]

    async def read_many(self, names: Sequence[str], delete: bool = False) -> list[bytes | None]:
        found = dict(zip(names, await self._script(self._read, names, int(delete)), strict=True))
        found |= await self._read_inherited([x for x in found if found[x] is None], delete)
        return [found[name] for name in names]

    async def read_chain(self, name: str) -> Chain | None:
        read = partial(self._script, self._read_chain, [name])
        if (found := await read()) is None:
            if (value := (await self._read_inherited([name], delete=False)).get(name)) is None:
                return None
            if (entry := await self._inherited_entry(PREFIX + name)) is None:
                return Chain(value, [])
            await self._adopt(name, value, entry)
            if (found := await read()) is None:
                return None
        value, *rest = found
        links = [Link(key.decode(), x) for key, x in zip(rest[::2], rest[1::2], strict=True)]
        return Chain(value, links[::-1])

    async def is_older(self) -> bool:
        return bool(await self._script(self._is_older, []))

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

    async def _inherited_entry(self, key: str) -> Any:
        entry = await self.send(lambda to: to.hget(PREFIX + "entries", key))
        return entry and json.loads(entry)

    async def _adopt(self, name: str, value: bytes, entry: Any) -> None:
        """Copy an inherited chain into the slot, where it can grow. Its old links expire."""
        owner, links = entry["owner"], []
        while key := entry.get("link"):
            entry = await self._inherited_entry(key)
            link = await self.send(methodcaller("get", key))
            if not (entry and link):
                return
            links.append(Link(f"link:{secrets.token_hex(16)}", link))
        if (millis := await self.send(methodcaller("pttl", PREFIX + name))) > 0:
            write = Write(name, owner, value, millis / 1e3, links=links[::-1], expected=b"")
            await self.write(write, sys.maxsize)  # The next write makes room.

    async def _script(
        self, script: AsyncScript, names: Sequence[str], *args: bytes | str | int
    ) -> Any:
        keys = "meta", "expiries", "sizes", *names
        version, result = await self.send(
            lambda to: script([self._prefix + key for key in keys], args, to)
        )
        if version not in (b"1", b"%d" % VERSION):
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
