"""What is the same wherever records are kept: names, limits, the deadline and errors.

A record's name is a digest of its caller, kind and key, so no key can spell another caller's
record, and a database never sees text that a client chose.
"""

import asyncio
import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Protocol, TypeVar

import structlog

from proxy.config.store import StoreSettings
from proxy.core.errors import Unavailable

log = structlog.get_logger(__name__)
T = TypeVar("T")

VERSION = 1
"""Of the names and of both databases' layouts. A change needs a migration from every older one."""
OVERHEAD = 256
"""Bytes counted for a record's name and index entries, so that tiny records are bounded too."""
TURNS = 16
"""How many operations a database is given at once."""
FORMERLY: ContextVar[tuple[str, str] | None] = ContextVar("formerly", default=None)
"""In a named caller's request: its id, and the id that the request's key had before it was named.
What is not found under the first is looked for under the second, in the same round trip."""


class StoreFault(Exception):
    """A database failed. Clients see `state`, and the log `detail`. Neither holds a secret."""

    def __init__(self, state: str, detail: str = "") -> None:
        self.state = state
        self.detail = detail


def wrong_version(found: object) -> StoreFault:
    return StoreFault(
        f"has format version {found}, and this proxy reads version {VERSION}: "
        "upgrade the proxy, or give it another store"
    )


class Database(Protocol):
    """Each method is atomic across processes, and raises only `StoreFault`."""

    async def write(self, name: str, value: bytes, size: int, ttl: float, capacity: int) -> int:
        """Write, then evict the records nearest to expiry until the sizes fit. Return how many."""

    async def read(self, name: str, delete: bool) -> bytes | None: ...

    async def read_many(self, names: Sequence[str], delete: bool = False) -> list[bytes | None]: ...

    async def aclose(self) -> None: ...


class Store:
    """Records that are scoped by caller, and expire. Raises `Unavailable` if it is down or full.

    The proxy's own kinds are `response`, `approval` and `rounds`. A plugin names its own.
    """

    def __init__(self, database: Database, settings: StoreSettings) -> None:
        self.database = database
        self._settings = settings
        self._capacity = int(settings.max_mb * 2**20)
        self._has_evicted = False
        self._turns = asyncio.Semaphore(TURNS)
        self._timeouts = 0

    async def put(self, caller: str, kind: str, key: str, value: bytes) -> None:
        """Write a record. Once this returns, the record survives a crash."""
        size = len(value) + OVERHEAD
        if size > self._capacity:
            raise _report(StoreFault(f"is full: a record of {size} bytes is over store.max_mb"))
        name, ttl = _name(caller, kind, key), self._settings.ttl
        write = partial(self.database.write, name, value, size, ttl, self._capacity)
        evicted = await self._run(write)
        if evicted and not self._has_evicted:
            self._has_evicted = True
            log.warning("store is evicting its oldest records", max_mb=self._settings.max_mb)

    async def get(self, caller: str, kind: str, key: str) -> bytes | None:
        return await self._read(caller, kind, key, delete=False)

    async def get_many(self, caller: str, kind: str, keys: Sequence[str]) -> list[bytes | None]:
        """Each key's record, in one round trip."""
        return await self._read_many(_ids(caller), kind, keys, delete=False) if keys else []

    async def take(self, caller: str, kind: str, key: str) -> bytes | None:
        """Read and delete at once: of several processes that try, one gets the record."""
        return await self._read(caller, kind, key, delete=True)

    async def aclose(self) -> None:
        await self.database.aclose()

    async def _read(self, caller: str, kind: str, key: str, delete: bool) -> bytes | None:
        if len(ids := _ids(caller)) > 1:
            return (await self._read_many(ids, kind, [key], delete))[0]
        return await self._run(partial(self.database.read, _name(caller, kind, key), delete))

    async def _read_many(
        self, ids: Sequence[str], kind: str, keys: Sequence[str], delete: bool
    ) -> list[bytes | None]:
        names = [_name(caller, kind, key) for caller in ids for key in keys]
        found = await self._run(partial(self.database.read_many, names, delete))
        pairs = zip(found[: len(keys)], found[-len(keys) :], strict=True)
        return [former if own is None else own for own, former in pairs]

    async def _run(self, operation: Callable[[], Awaitable[T]]) -> T:
        """The deadline starts with the operation's turn, so a burst is not taken for an outage.
        Those that wait for a turn fail as soon as one ahead of them runs out of time."""
        timeouts = self._timeouts
        try:
            async with self._turns:
                if self._timeouts != timeouts:
                    raise TimeoutError
                return await self._in_time(operation)
        except TimeoutError:
            raise _report(StoreFault(f"did not answer in {self._settings.timeout:g} s")) from None
        except StoreFault as fault:
            raise _report(fault) from None

    async def _in_time(self, operation: Callable[[], Awaitable[T]]) -> T:
        try:
            async with asyncio.timeout(self._settings.timeout):
                return await operation()
        except TimeoutError:
            self._timeouts += 1
            raise


def _ids(caller: str) -> Sequence[str]:
    both = FORMERLY.get()
    return both if both and both[0] == caller else (caller,)


def _name(caller: str, kind: str, key: str) -> str:
    return f"{kind}:{hashlib.sha256(json.dumps([caller, key]).encode()).hexdigest()}"


def _report(fault: StoreFault) -> Unavailable:
    log.error("store failed", state=fault.state, detail=fault.detail)
    return Unavailable(f"The store {fault.state}.", code="store_unavailable")
