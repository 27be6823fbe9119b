"""The most that a server can do on one core, with the worker and the client on the others."""

import asyncio
import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from benchmarks.overhead import measures, work
from benchmarks.overhead.servers import Bench, Server

_KEPT_UP = 0.9
"""The share of the worker's pace at which the streams must still run."""
_RAMP = 2
"""Seconds over which the streams start."""


@contextmanager
def _on(cores: set[int]) -> Iterator[None]:
    """A process that is started here stays on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


async def _paced(server: Server, streams: int) -> tuple[float, float, float]:
    """A stream's median seconds, the p99 gap in it, and the server's busiest second."""

    async def stream(delay: float) -> tuple[list[float], bytes]:
        await asyncio.sleep(delay)
        times, pieces = [time.perf_counter()], []
        async with server.post(work.request(work.PACED)) as reply:
            async for piece in reply.content.iter_any():
                times.append(time.perf_counter())
                pieces.append(piece)
        return times, b"".join(pieces)

    running = asyncio.gather(*(stream(_RAMP * n / streams) for n in range(streams)))
    used = [server.cpu()]
    while not (await asyncio.wait([running], timeout=1))[0]:
        used.append(server.cpu())
    times, replies = zip(*running.result(), strict=True)
    for reply in replies[:: max(streams // 32, 1)]:
        server.verify(work.PACED, reply)
    gaps = [later - earlier for each in times for earlier, later in pairwise(each[2:])]
    return (
        statistics.median(each[-1] - each[0] for each in times),
        statistics.quantiles(gaps, n=100)[-1],
        max(later - earlier for earlier, later in pairwise(used)),
    )


async def _tokens(server: Server, length: int) -> str:
    """Add a quarter more streams, until they fall behind the worker."""
    streams, best = 128, "under 6,400 | | "
    while streams < 4000:
        seconds, gap, busy = await _paced(server, streams)
        if length * work.PACED.pace / seconds < _KEPT_UP:
            break
        best = f"{streams * length / seconds:,.0f} | {gap * 1e3:.0f} | {busy:.0%}"
        streams += streams // 4
    return best


async def _requests(server: Server, count: int = 6400) -> str:
    bodies = [work.request(work.SHORT) for _ in range(count)]
    used, seconds = await measures.timed(server, work.SHORT, bodies, 64)
    return f"{count / seconds:,.0f} | {used / seconds:.0%}"


async def show(bench: Bench, labels: list[str]) -> None:
    own, *others = sorted(os.sched_getaffinity(0))
    print("\n| On one core | tokens/s | p99 gap, ms | busy | requests/s | busy |")
    print("|---" * 6 + "|")
    with _on({*others}):
        async with bench.running_worker(stepped=True):
            for label in labels:
                with _on({own}):
                    async with bench.running(label) as server:
                        os.sched_setaffinity(0, others)
                        requests = await _requests(server)
                        tokens = await _tokens(server, bench.lengths[str(work.PACED.seed)][0])
                print(f"| {label} | {tokens} | {requests} |", flush=True)
