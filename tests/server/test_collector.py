"""Memory is given back, and a full collection waits for a moment with few objects."""

import asyncio
import gc
import mmap
import platform
import weakref
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from proxy.core.collector import Collector
from tests.server.reloading import until


class Cycle:
    def __init__(self):
        self.itself = self


def old_garbage():
    cycle = Cycle()
    gc.collect(1)
    return weakref.ref(cycle)


@asynccontextmanager
async def collecting(patience):
    gc.collect()
    collector, before = Collector(patience, interval=0.001), gc.get_threshold()
    task = asyncio.create_task(collector.run())
    await asyncio.sleep(0)
    try:
        yield collector
    finally:
        task.cancel()
        await asyncio.wait([task])
    assert gc.get_threshold() == before


async def test_a_collection_waits_until_many_objects_are_gone():
    async with collecting(patience=600) as collector:
        garbage, body = old_garbage(), [[] for _ in range(300_000)]
        collector.release_memory()
        await asyncio.sleep(0.1)
        assert garbage()
        del body
        await until(lambda: garbage() is None)


async def test_one_that_is_due_comes_although_they_stay():
    async with collecting(patience=0.05):
        garbage, body = old_garbage(), [str(at) for at in range(300_000)]
        for _ in range(11):
            gc.collect(1)
        await until(lambda: garbage() is None)
        del body


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's heaps.")
async def test_freed_memory_goes_back_to_the_system():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    async with collecting(patience=600):
        blocks = [b"x" * 100_000 for _ in range(1500)]
        peak = resident()
        blocks = blocks[::100]  # Those that stay keep the heap from shrinking by itself.
        await until(lambda: resident() < peak - 80 * 2**20)
