"""Counts in the store's Redis, which hold across replicas.

A running request holds a place that its process renews, so the places of a process that died come
free by themselves. While Redis is away each process counts alone, and no request fails for that.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any, TypeVar, cast

import structlog
from limits.aio.storage import RedisStorage

from proxy.callers.counts import LocalCounts, Minutes
from proxy.store import Store
from proxy.store.database import StoreFault
from proxy.store.redis import PREFIX, RedisDatabase

log = structlog.get_logger("proxy.app")
T = TypeVar("T")

_PREFIX = f"{PREFIX}callers"
_PATIENCE_SECONDS = 1
_ALONE_SECONDS = 5
_PLACE_SECONDS = 30

# Takes or renews the places in ARGV[2...], unless ARGV[1] is a limit and has been reached.
_HOLD = f"""
local now, most = tonumber(redis.call('TIME')[1]), tonumber(ARGV[1])
redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
if most > 0 and redis.call('ZCARD', KEYS[1]) >= most then return 0 end
for at = 2, #ARGV do redis.call('ZADD', KEYS[1], now + {_PLACE_SECONDS}, ARGV[at]) end
redis.call('EXPIRE', KEYS[1], {_PLACE_SECONDS})
return 1
"""


class _Borrowed(RedisStorage):
    """The library's storage on the store's client, which may be a cluster's."""

    def __init__(self, client: Any) -> None:
        self._client = client
        super().__init__("async+redis://", implementation="redispy", key_prefix=_PREFIX)

    def configure_bridge(self) -> None:
        cast(Any, self.bridge).connection_getter = lambda _: self._client


class SharedCounts:
    def __init__(self, store: Store, local: LocalCounts) -> None:
        self._database = cast(RedisDatabase, store.database)
        self._local = local
        self._minutes: dict[int, Minutes] = {}
        self._held: dict[str, set[str]] = {}
        self._renewing: asyncio.Task[None] | None = None
        self._alone_until = 0.0

    async def ask(self, name: str, most: int) -> float:
        wait = await self._send(lambda to: self._on(to).ask(name, most))
        return await self._local.ask(name, most) if wait is None else wait

    async def spent(self, name: str, most: int) -> float:
        wait = await self._send(lambda to: self._on(to).spent(name, most))
        return await self._local.spent(name, most) if wait is None else wait

    async def spend(self, name: str, tokens: int) -> None:
        await self._local.spend(name, tokens)
        await asyncio.shield(self._send(lambda to: self._on(to).spend(name, tokens)))

    async def enter(self, name: str, request_id: str, most: int | None) -> bool:
        if not await self._local.enter(name, request_id, most):
            return False
        if most is None:
            return True
        self._renewing = self._renewing or asyncio.create_task(self._renew(), context=Context())
        self._held.setdefault(name, set()).add(request_id)
        return await self._hold(name, most, request_id) != 0

    async def leave(self, name: str, request_id: str) -> None:
        await self._local.leave(name, request_id)
        if request_id in self._held.get(name, ()):
            self._held[name].remove(request_id)
            await asyncio.shield(self._release(name, request_id))

    async def aclose(self) -> None:
        if self._renewing:
            self._renewing.cancel()
            await asyncio.wait([self._renewing])

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_PLACE_SECONDS / 3)
            for name, held in list(self._held.items()):
                if sent := set(held):
                    await self._hold(name, 0, *sent)
                    if ended := sent - held:  # Their leaving may have overtaken the renewal.
                        await self._release(name, *ended)

    async def _hold(self, name: str, most: int, *ids: str) -> int | None:
        return await self._send(lambda to: to.eval(_HOLD, 1, _places(name), most, *ids))

    async def _release(self, name: str, *ids: str) -> None:
        await self._send(lambda to: to.zrem(_places(name), *ids))

    def _on(self, client: object) -> Minutes:
        if id(client) not in self._minutes:
            self._minutes[id(client)] = Minutes(_Borrowed(client))
        return self._minutes[id(client)]

    async def _send(self, command: Callable[[Any], Awaitable[T]]) -> T | None:
        """None if Redis fails, or has just failed."""
        if time.monotonic() < self._alone_until:
            return None
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await self._database.send(command)
        except (StoreFault, TimeoutError) as error:
            if time.monotonic() >= self._alone_until:
                state = error.state if isinstance(error, StoreFault) else "is slow to answer"
                log.warning("callers' limits are not shared", cause=f"the store {state}")
            self._alone_until = time.monotonic() + _ALONE_SECONDS
            return None


def _places(name: str) -> str:
    return f"{_PREFIX}:{name}:running"
