"""The processes of a run, and what can be seen of them from outside."""

import asyncio
import os
import re
import resource
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp

HANG = 120
"""Seconds after which a request, or any wait, counts as hung."""
GROWTH = 1.1
"""The most that memory may grow once the proxy is warm."""


@dataclass
class Child:
    command: list[str]
    log: Path

    async def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                sys.executable, *self.command, stdout=log, stderr=log
            )

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    def usage(self) -> tuple[float, int]:
        """Resident MiB and open descriptors."""
        return resident(self.process.pid), len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def helpers(self) -> float:
        """The resident MiB of the processes that this one has started."""
        size = 0.0
        for file in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(file.read_bytes().rpartition(b")")[2].split()[1]) == self.process.pid:
                    size += resident(int(file.parent.name))
        return size

    def take_peak(self) -> float:
        """The most resident MiB since the last call, by the kernel's own count."""
        folder = Path(f"/proc/{self.process.pid}")
        peak = re.search(r"VmHWM:\s*(\d+)", (folder / "status").read_text())
        (folder / "clear_refs").write_text("5")
        return int(peak[1]) / 1024 if peak else 0


def resident(pid: int) -> float:
    """MiB, which are none once the process has ended."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    except OSError:
        return 0
    return pages * resource.getpagesize() / 2**20


@asynccontextmanager
async def running(folder: Path, workers: list[list[str]]) -> AsyncIterator[list[Child]]:
    """The proxy, with the folder's `proxy.toml`, and then the workers."""
    commands = [["-m", "proxy", "--config", f"{folder}/proxy.toml"], *workers]
    children = [Child(command, folder / f"{at}.log") for at, command in enumerate(commands)]
    async with AsyncExitStack() as stack:
        for child in children:
            await child.start()
            stack.push_async_callback(child.kill)
        try:
            yield children
        except Exception:
            print(*(child.log.read_text()[-3000:] for child in children), file=sys.stderr)
            raise


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


async def gauge(session: aiohttp.ClientSession, name: str) -> float:
    """The sum over a metric's labels, or -1 while the proxy is not listening."""
    try:
        async with session.get("/metrics") as response:
            return sum(
                map(float, re.findall(rf"^{name}{{.*}} (\S+)$", await response.text(), re.M))
            )
    except aiohttp.ClientConnectionError:
        return -1


async def wait_for(
    read: Callable[[], Awaitable[float]], value: float, pause: float = 0.05
) -> float:
    """The seconds until `read` gives `value`."""
    began = time.monotonic()
    async with asyncio.timeout(HANG):
        while await read() != value:  # noqa: ASYNC110
            await asyncio.sleep(pause)
    return time.monotonic() - began
