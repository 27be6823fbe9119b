"""The most that a server can do on one core, with the worker and the client on the others."""

import asyncio
import os
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise

from benchmarks.overhead import measures, turns, work
from benchmarks.overhead.servers import Bench, Server

_KEPT_UP = 0.9
"""The share of the worker's pace at which the streams must still run."""
_RAMP = 2
"""Seconds over which the streams start."""
_PROBES, _LEAST_STEP, _MOST = 9, 1.06, 4000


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


@dataclass
class _Search:
    """Adds streams while they keep up with the worker, and takes some away when they do not. Each
    change of direction makes the step smaller."""

    server: Server
    length: int
    streams: float = 500
    step: float = 1.6
    rising: bool = True

    async def probe(self) -> tuple[float, float, float] | None:
        """Tokens a second, the p99 gap and the busiest second, unless the streams fell behind."""
        streams = round(self.streams)
        seconds, gap, busy = await _paced(self.server, streams)
        kept_up = self.length * work.PACED.pace / seconds >= _KEPT_UP
        if kept_up != self.rising:
            self.rising, self.step = kept_up, max(self.step**0.5, _LEAST_STEP)
        self.streams = min(streams * self.step, _MOST) if kept_up else streams / self.step
        return (streams * self.length / seconds, gap * 1e3, busy * 100) if kept_up else None


async def _requests(server: Server, count: int = 640) -> tuple[float, float]:
    bodies = [work.request(work.SHORT) for _ in range(count)]
    used, seconds = await measures.timed(server, work.SHORT, bodies, 64)
    return count / seconds, used / seconds * 100


def _show(titles: Sequence[str], runs: Mapping[str, Sequence[Sequence[float]]]) -> None:
    for at, title in enumerate(titles):
        turns.show(f"ceiling, {title}", {label: [x[at] for x in runs[label]] for label in runs})


async def show(bench: Bench, labels: list[str]) -> None:
    own, *others = sorted(os.sched_getaffinity(0))
    with _on({*others}):
        async with bench.running_worker(stepped=True), AsyncExitStack() as stack:
            with _on({own}):
                servers = {x: await stack.enter_async_context(bench.running(x)) for x in labels}
            _show(
                ("requests/s", "busy with those, %"), await turns.in_turns(_requests, servers, 30)
            )
            length = bench.lengths[str(work.PACED.seed)][0]
            searches = {label: _Search(server, length) for label, server in servers.items()}
            probes = await turns.in_turns(_Search.probe, searches, _PROBES)
    # The middle one of the last three that kept up.
    found = {label: sorted([*filter(None, each)][-3:]) for label, each in probes.items()}
    middles = {label: [each[len(each) // 2]] for label, each in found.items() if each}
    _show(("tokens/s", "p99 gap at those, ms", "busy with those, %"), middles)
