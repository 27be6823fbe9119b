"""What is the same wherever records are kept: names, limits, the deadline and errors.

A record's name is a digest of its caller, kind and key, so no key can spell another caller's
record, and a database never sees text that a client chose.
"""

import asyncio
import hashlib
import json
import math
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import TypeVar

import structlog

from proxy.config.store import StoreSettings
from proxy.core.errors import Unavailable
from proxy.store.database import TURNS, Chain, Database, Link, StoreFault, Write, too_large

log = structlog.get_logger(__name__)
T = TypeVar("T")

FORMERLY: ContextVar[tuple[str, str] | None] = ContextVar("formerly", default=None)
"""In a named caller's request: its id, and the id that the request's key had before it was named.
What is not found under the first is looked for under the second, in the same round trip."""
_PROTECTED = frozenset({"approval", "answer", "attempt", "outcome"})
"""The kinds whose loss would lose or repeat a tool call. They are evicted last."""
_LIVES = dict.fromkeys(("answer", "attempt", "outcome"), 86_400)
"""Seconds, for the kinds that only a retry reads. They would otherwise crowd out the rest."""


class Store:
    """Records that are scoped by caller, and expire. Raises `Unavailable` if it is down or full.

    The proxy's own kinds are listed in docs/plugins.md. A plugin names its own.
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
        await self.put_chain(caller, kind, key, value, ())

    async def put_chain(
        self,
        caller: str,
        kind: str,
        key: str,
        value: bytes,
        links: Sequence[bytes],
        *,
        base: str | None = None,
        expected: bytes | None = None,
    ) -> bool:
        """Write a record whose chain is that of the link `base`, and then `links`.

        False, with nothing written, if `base` is gone or is another caller's, or if the record's
        present value is not the `expected` one.
        """
        name, ttl = _name(caller, kind, key), min(self._settings.ttl, _LIVES.get(kind, math.inf))
        named = [Link(f"link:{secrets.token_hex(16)}", link) for link in links]
        write = Write(name, _owner(caller), value, ttl, kind in _PROTECTED, base, named, expected)
        if write.size > self._capacity:
            raise _report(too_large(write.size))
        evicted = await self._run(partial(self.database.write, write, self._capacity))
        if evicted and not self._has_evicted:
            self._has_evicted = True
            log.warning("store is evicting its oldest records", max_mb=self._settings.max_mb)
        return evicted is not None

    async def get_chain(self, caller: str, kind: str, key: str) -> tuple[str, Chain] | None:
        """The id of the caller that the record is under, and the record with its links.
        It takes one round trip for each id, however long the chain."""
        for owner in _ids(caller):
            if chain := await self._run(partial(self.database.read_chain, _name(owner, kind, key))):
                return owner, chain
        return None

    async def get(self, caller: str, kind: str, key: str) -> bytes | None:
        return await self._read(caller, kind, key, delete=False)

    async def get_many(self, caller: str, kind: str, keys: Sequence[str]) -> list[bytes | None]:
        """Each key's record, in one round trip."""
        return await self._read_many(_ids(caller), kind, keys, delete=False) if keys else []

    async def take(self, caller: str, kind: str, key: str) -> bytes | None:
        """Read and delete at once: of several processes that try, one gets the record."""
        return await self._read(caller, kind, key, delete=True)

    async def is_older(self) -> bool:
        """Whether using the store would migrate it, and so shut out earlier releases."""
        return await self._run(self.database.is_older)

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


@lru_cache(1024)
def _owner(caller: str) -> str:
    return hashlib.sha256(json.dumps(caller).encode()).hexdigest()[:32]


def _report(fault: StoreFault) -> Unavailable:
    log.error("store failed", state=fault.state, detail=fault.detail)
    return Unavailable(f"The store {fault.state}.", code="store_unavailable")
