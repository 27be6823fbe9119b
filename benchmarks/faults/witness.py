"""Times the gaps in a stream: `python -m benchmarks.faults.witness FOLDER PORT URL PID FILE`.

This process is both the client and the worker of steady streams, so nothing but
the proxy, whose process is `PID`, lies between a token and its arrival. Each line of the file has
the moment at which a token came, and the three figures of `Reading.since`.
"""

import asyncio
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

import aiohttp

from benchmarks.faults.processes import gauge, wait_for
from proxy.testing import Reply, ScriptedWorker

MODEL, WORKERS = "witness", 4
_PACE, _TOKENS = 0.05, 200
_USUAL_FAULT, _SLOW_FAULT = 2.5e-6, 50e-6
"""Seconds for a page fault. It is slow where a virtual machine must get the page from its host."""


@dataclass(frozen=True)
class Reading:
    moment: float
    used: float
    """The proxy's CPU time."""
    in_kernel: float
    faults: int
    theirs: dict[str, float]
    """The time that each of the proxy's threads has waited for a core."""
    ours: dict[str, float]

    @classmethod
    def of(cls, pid: int) -> Self:
        clock = ~pid << 3 | 2  # As `clock_getcpuclockid` gives it on Linux.
        now, used = time.monotonic(), time.clock_gettime(clock)
        stat = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        in_kernel = int(stat[12]) / os.sysconf("SC_CLK_TCK")
        return cls(now, used, in_kernel, int(stat[7]), _waits(pid), _waits("self"))

    def since(self, before: Self) -> tuple[float, float, float]:
        """A token's delay; the part of it in which the proxy either worked, or was blocked though
        it could have had a core; and that part with page faults at their usual cost."""
        late = self.moment - before.moment - _PACE
        seen = late - _added(before.ours, self.ours)
        worked, blocked = self.used - before.used, seen - _added(before.theirs, self.theirs)
        own = max(min(seen, worked), blocked, 0)
        faults, in_kernel = self.faults - before.faults, self.in_kernel - before.in_kernel
        excess = min(in_kernel, faults * _SLOW_FAULT) - faults * _USUAL_FAULT
        return late, own, max(own - max(excess, 0), 0)


def _waits(pid: int | str) -> dict[str, float]:
    waits = {}
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # It has ended.
            waits[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waits


def _added(before: dict[str, float], after: dict[str, float]) -> float:
    return sum(waited - before.get(thread, 0) for thread, waited in after.items())


async def watch(session: aiohttp.ClientSession, pid: int, file: TextIO) -> None:
    """Two streams overlap, so that one goes on while the other is begun again."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    before = Reading.of(pid)

    async def follow(delay: float) -> None:
        nonlocal before
        await asyncio.sleep(delay)
        while True:
            async with session.post("/v1/chat/completions", json=body) as reply:
                reply.raise_for_status()
                async for _ in reply.content.iter_any():
                    if time.monotonic() - before.moment > _PACE / 2:
                        now = Reading.of(pid)
                        print(now.moment, *now.since(before), file=file)
                        before = now

    await asyncio.gather(follow(0), follow(_PACE * _TOKENS / 2))


async def serve(folder: str, port: str, url: str, pid: str, file: TextIO) -> None:
    reply = Reply("a" * _TOKENS, pace=_PACE)
    async with (
        ScriptedWorker(folder, respond=lambda _: reply, port=int(port)),
        aiohttp.ClientSession(url) as session,
    ):
        await wait_for(lambda: gauge(session, "proxy_worker_healthy"), WORKERS)
        await watch(session, int(pid), file)


if __name__ == "__main__":
    with Path(sys.argv[-1]).open("w", buffering=1) as gaps:
        asyncio.run(serve(*sys.argv[1:-1], gaps))
