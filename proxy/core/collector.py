"""Chooses the moment for a full garbage collection, which holds up every stream.

Its length grows with the number of objects, and one heavy request can bring a million. Python would
collect just then, since it counts allocations. So a collection that is due waits, for a bounded
time, until there are about as many objects as after the last one.
"""

import asyncio
import ctypes
import gc
import sys
import time
from contextlib import suppress

_FEW_MORE = 200_000
"""Blocks of memory. Walking their objects takes some ten milliseconds."""
_USUAL, _AT_THE_LATEST = 10, 100
"""Collections of the middle generation, for a full one. The first is Python's own figure."""


class Collector:
    def __init__(self, patience: float = 30, interval: float = 0.1) -> None:
        self._patience, self._interval = patience, interval
        self._running = self._asked = False

    def release_memory(self) -> None:
        """Have garbage freed, and its memory given back to the system. Any thread may ask. Until
        `run` is called, it happens at once."""
        if self._running:
            self._asked = True
        else:
            gc.collect()  # It also empties Python's free lists, whose few objects hold arenas.
            _trim()

    async def run(self) -> None:
        thresholds, blocks = gc.get_threshold(), sys.getallocatedblocks()
        gc.set_threshold(*thresholds[:2], _AT_THE_LATEST)
        self._running = True
        try:
            while True:
                await asyncio.sleep(10 * self._interval)
                if self._asked or gc.get_count()[2] > _USUAL:
                    await self._until_at_most(blocks + _FEW_MORE)
                    self._asked = False
                    gc.collect()
                    blocks = sys.getallocatedblocks()
                    await asyncio.to_thread(_trim)
        finally:
            self._running = False
            gc.set_threshold(*thresholds)

    async def _until_at_most(self, blocks: int) -> None:
        deadline = time.monotonic() + self._patience
        while sys.getallocatedblocks() > blocks and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(self._interval)


def _trim() -> None:
    """glibc keeps what is freed, unless it is asked."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


COLLECTOR = Collector()
