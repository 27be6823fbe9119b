"""One budget for the memory that the bodies in flight take, as bytes, parsed and as requests.

A body is charged as it arrives, so a slow sender holds only what it has sent. It goes on only while
all of it would fit and leave room, so smaller bodies get past larger ones. One body at a time may
stand outside the budget. So the largest can be served, and bodies that wait never block each other
for good. The bound is therefore the budget and one body.
"""

from __future__ import annotations

import asyncio
import re
import time

from proxy.config.server import Limits
from proxy.core.errors import Overloaded
from proxy.telemetry import metrics

FREE_BYTES = 16 * 1024
"""A body up to this size is not counted. Its connection's buffers are larger."""

# Measured peaks, for each byte of a body and each JSON value in it. Python stores a whole text in
# two bytes a character if one of them is beyond Latin-1, and in four if one is an emoji.
_PLAIN, _WIDE, _WIDEST, _VALUE = 4, 6, 10, 200
_FOUR_BYTES = range(0xF0, 0xF5)
"""What such a character begins with in UTF-8."""
_SURROGATE = re.compile(rb"\\u[dD]")
_STEP = 2**20
"""Bytes that are weighed in a few milliseconds. More go to a thread."""
_SMALL = 2**18
"""Up to here, assuming the worst of escapes costs less than looking at them."""
_FULL = "Other requests take all the memory for bodies (limits.in_flight_mb); try again."
_MAX_WAITING = 128
"""The server has read ahead for each of them, up to about a megabyte."""


def weigh(data: bytes, limits: Limits) -> tuple[int, int]:
    """The memory that a request with this JSON may take, and the most values that it can have,
    which are counted no further than the limit needs."""
    factor, values = _PLAIN, 0
    for at in range(0, len(data), _STEP):
        piece = data[at : at + _STEP]
        for mark in (b",", b"[", b"{") if values <= limits.values else ():
            # Where marks are few, as in text, this is faster than `count`.
            values += len(piece) - len(piece.replace(mark, b""))
        emoji = not piece.isascii() and any(lead in piece for lead in _FOUR_BYTES)
        piece = data[at : at + _STEP + 2]  # An escape may lie across two steps.
        escapes = b"\\" in piece and b"\\u" in piece
        if emoji or (escapes and (len(data) <= _SMALL or _SURROGATE.search(piece))):
            factor = _WIDEST
        elif escapes or not piece.isascii():
            factor = max(factor, _WIDE)
    return factor * len(data) + _VALUE * min(values, limits.values), values


class Budget:
    """It belongs to the process, and outlives reloads."""

    def __init__(self) -> None:
        self._counted: dict[Share, int] = {}
        self._used = 0
        self._outside: Share | None = None
        self._waiting: dict[Share, asyncio.Future[None]] = {}

    def grant(self, share: Share) -> bool:
        """Count a share as it now is, if there is room."""
        if share is self._outside:
            return True
        if self._fits(share):
            self._count(share, share.cost)
        elif self._outside is None:
            self._outside = share
            self._count(share, 0)
        else:
            return False
        return True

    async def wait(self, share: Share, patience: float) -> None:
        """Until a share that was not granted is. Raises `Overloaded`."""
        if patience > 0 and len(self._waiting) < _MAX_WAITING:
            self._waiting[share] = turn = asyncio.get_running_loop().create_future()
            metrics.BODIES_WAITING.inc()
            try:
                self._admit()
                await asyncio.wait([turn], timeout=patience)
            finally:
                del self._waiting[share]
                metrics.BODIES_WAITING.dec()
            if turn.done():
                return
        raise Overloaded(_FULL)

    def release(self, share: Share) -> None:
        self._used -= self._counted.pop(share, 0)
        if share is self._outside:
            self._outside = None
        self._admit()

    def _fits(self, share: Share) -> bool:
        whole = max(share.cost, share.expected)
        room = min(4 * whole, share.size / 4)
        return self._used - self._counted.get(share, 0) + whole + room <= share.size

    def _count(self, share: Share, cost: int) -> None:
        self._used += cost - self._counted.get(share, 0)
        self._counted[share] = cost

    def _admit(self) -> None:
        if (outside := self._outside) and self._fits(outside):
            self._outside = None
            self._count(outside, outside.cost)
        for share, turn in self._waiting.items():
            if not turn.done() and self.grant(share):
                turn.set_result(None)


class Share:
    """What one request holds of the budget. Where it finds no room to grow, it must `wait`."""

    __slots__ = ("_budget", "_held", "_limits", "_patience", "cost", "expected", "size", "values")

    def __init__(self, budget: Budget, limits: Limits) -> None:
        self._budget = budget
        self._limits = limits
        self._patience = limits.receive_timeout
        self.size = limits.in_flight_mb * 2**20
        self.cost = self.expected = self.values = self._held = 0

    def arrived(self, size: int, declared: int) -> bool:
        """So many bytes of the body have come."""
        self.cost, self.expected = _PLAIN * size, _PLAIN * declared
        return self._budget.grant(self)

    async def complete(self, data: bytes) -> bool:
        """All of the body has come, and is about to be parsed."""
        if len(data) > _STEP:
            self.cost, self.values = await asyncio.to_thread(weigh, data, self._limits)
        else:
            self.cost, self.values = weigh(data, self._limits)
        return self._budget.grant(self)

    def hold(self, data: bytes) -> None:
        """A history that the body names. It is already in memory, so it cannot wait."""
        self._held += len(data)
        if self._held > FREE_BYTES:
            self.cost += weigh(data, self._limits)[0]
            if not self._budget.grant(self):
                raise Overloaded(_FULL)

    async def wait(self) -> float:
        """Returns the seconds that it took."""
        began = time.monotonic()
        await self._budget.wait(self, self._patience)
        self._patience -= (waited := time.monotonic() - began)
        return waited

    def release(self) -> None:
        if self.cost:
            self._budget.release(self)
