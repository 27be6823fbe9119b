"""What each caller has used this minute, and has running. A minute starts with its first use."""

import time
from collections import defaultdict
from typing import Protocol

from limits import RateLimitItemPerMinute
from limits.aio.storage import MemoryStorage, Storage
from limits.aio.strategies import FixedWindowRateLimiter


class Counts(Protocol):
    async def ask(self, name: str, most: int) -> float:
        """Count a request. Returns 0, or if it is one too many, the seconds to wait."""

    async def spent(self, name: str, most: int) -> float:
        """0 while tokens are left, or else the seconds to wait."""

    async def spend(self, name: str, tokens: int) -> None: ...

    async def enter(self, name: str, request_id: str, most: int | None) -> bool:
        """Whether another request may run. `leave` must follow either way."""

    async def leave(self, name: str, request_id: str) -> None: ...


class _PerMinute(RateLimitItemPerMinute):
    def key_for(self, *identifiers: bytes | str | int | float) -> str:
        """The library's key holds the limit, so a new limit would start a new count."""
        return ":".join(map(str, identifiers))


class Minutes:
    def __init__(self, storage: Storage) -> None:
        self._limiter = FixedWindowRateLimiter(storage)

    async def ask(self, name: str, most: int) -> float:
        allowed = await self._limiter.hit(_PerMinute(most), name, "requests")
        return 0 if allowed else await self._rest(name, "requests")

    async def spent(self, name: str, most: int) -> float:
        allowed = await self._limiter.test(_PerMinute(most), name, "tokens")
        return 0 if allowed else await self._rest(name, "tokens")

    async def spend(self, name: str, tokens: int) -> None:
        await self._limiter.hit(_PerMinute(tokens), name, "tokens", cost=tokens)

    async def _rest(self, name: str, unit: str) -> float:
        stats = await self._limiter.get_window_stats(_PerMinute(1), name, unit)
        # Redis rounds to the nearest second, and a client that comes early is refused again.
        return min(max(stats.reset_time - time.time(), 0) + 0.5, 60)


class LocalCounts(Minutes):
    """Those of this process."""

    def __init__(self) -> None:
        super().__init__(MemoryStorage())
        self._running = defaultdict[str, set[str]](set)

    async def enter(self, name: str, request_id: str, most: int | None) -> bool:
        if most and len(self._running[name]) >= most:
            return False
        self._running[name].add(request_id)
        return True

    async def leave(self, name: str, request_id: str) -> None:
        self._running[name].discard(request_id)
