"""Gives memory back to the system, and chooses the moment for a full garbage collection.

A collection holds up every stream for a time that grows with the number of objects, and one heavy
request can bring a million. Python would collect just then, since it counts allocations. So one
that is due waits, for a bounded time, until there are about as many objects as after the last.
"""

import asyncio
import ctypes
import gc
import mmap
import sys
import time
from contextlib import suppress

_FEW_MORE = 200_000
"""Blocks of memory. Walking their objects takes some ten milliseconds."""
_USUAL, _AT_THE_LATEST = 10, 100
"""Collections of the middle generation, for a full one. The first is Python's own figure."""
_WORTH_TRIMMING = 32 << 20
"""Bytes by which the process has grown."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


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
        least = _resident()
        self._running = True
        try:
            while True:
                await asyncio.sleep(10 * self._interval)
                if self._asked or gc.get_count()[2] > _USUAL:
                    await self._until_at_most(blocks + _FEW_MORE)
                    self._asked = False
                    gc.collect()
                    blocks = sys.getallocatedblocks()
                elif (now := _resident()) < least + _WORTH_TRIMMING:
                    least = min(least, now)
                    continue
                await asyncio.to_thread(_trim)
                least = _resident()
        finally:
            self._running = False
            gc.set_threshold(*thresholds)

    async def _until_at_most(self, blocks: int) -> None:
        """At two looks in a row, since freeing the objects may have just held up the loop."""
        deadline, looks = time.monotonic() + self._patience, 0
        while time.monotonic() < deadline:
            looks = looks + 1 if sys.getallocatedblocks() <= blocks else 0
            if looks == 2:
                return
            await asyncio.sleep(self._interval)


def _resident() -> int:
    with suppress(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return 0


def map_large_blocks() -> None:
    """Once it has freed a block of up to 32 MB, glibc takes such blocks from its heaps, one for
    each thread, where they stay. A block with its own mapping goes back as soon as it is freed."""
    with suppress(OSError, AttributeError, TypeError):
        for option, size in (_M_MMAP_THRESHOLD, 2**21), (_M_TRIM_THRESHOLD, 2**23):
            ctypes.CDLL(None).mallopt(option, size)


def _trim() -> None:
    """glibc keeps what is freed, unless it is asked."""
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


COLLECTOR = Collector()
