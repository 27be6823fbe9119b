"""`[server] workers = N`: N copies of the command, on sockets that share one port.

The kernel spreads connections over the sockets. The copies write their metrics to one folder, so
any of them reports the sum. A copy that dies is replaced; all stop when the supervisor does,
however it ends, because their standard input closes. Each copy reloads for itself. SIGHUP reaches
it as a byte on that input, since the signal would kill a copy that is still starting.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import structlog
from prometheus_client.multiprocess import mark_process_dead

from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.server.copies import FOLDER, SOCKET, line
from proxy.server.sockets import bind
from proxy.telemetry.export import exporting

log = structlog.get_logger(__name__)

_LONGEST_PAUSE = 30


async def supervise(
    settings: Settings, load: Callable[[], Settings], arguments: Sequence[str]
) -> None:
    with ExitStack() as stack:
        with bind(settings) as probe:  # Unshared, so that a port in use is an error.
            port = probe.getsockname()[1]
        folder = os.environ[FOLDER] = stack.enter_context(TemporaryDirectory(prefix="proxy-"))
        stack.enter_context(exporting(settings.telemetry, traces=False))
        copies = _Copies(settings, load, port, arguments, Path(folder))
        loop = asyncio.get_running_loop()
        for number in signal.SIGTERM, signal.SIGINT:
            loop.add_signal_handler(number, copies.stop.set)
        loop.add_signal_handler(signal.SIGHUP, copies.reload)
        for message in await asyncio.gather(*map(copies.keep, range(settings.server.workers))):
            if message:
                raise ConfigError(message)


@dataclass
class _Copies:
    settings: Settings
    load: Callable[[], Settings]
    port: int
    arguments: Sequence[str]
    folder: Path
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    _inputs: dict[int, asyncio.StreamWriter] = field(default_factory=dict)
    _failing: set[int] = field(default_factory=set)

    def reload(self) -> None:
        for each in self._inputs.values():
            if not each.is_closing():
                each.write(b"\n")

    async def keep(self, place: int) -> str | None:
        """Keep one copy running until `stop`. If it cannot start, stop them all and return why.

        A replacement reads the files as they are now, which the others may have refused. So its
        failure stops the rest only once none of them serves.
        """
        pause, first = 1, True
        while not self.stop.is_set():
            pid, code = await self._run(place)
            if (report := self.folder / f"{pid}.error").exists():
                message = report.read_text(encoding="utf-8")
                report.unlink()
                self._failing.add(place)
                if first or len(self._failing) == self.settings.server.workers:
                    self.stop.set()
                    return message
                log.error("server process cannot start", cause=message)
                pause = min(2 * pause, _LONGEST_PAUSE)
            elif not self.stop.is_set():
                log.error("server process died", pid=pid, code=code)
                pause = 1
            first = False
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stop.wait(), pause)
        return None

    async def _run(self, place: int) -> tuple[int, int]:
        with bind(self.settings, self.port, shared=True) as sock:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "proxy", *self.arguments),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[sock.fileno()],
                env=os.environ | {SOCKET: str(sock.fileno())},
            )
        assert child.stdin
        self._inputs[place] = child.stdin
        self._failing.discard(place)
        waits = [asyncio.create_task(child.wait()), asyncio.create_task(self.stop.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        waits[1].cancel()
        child.stdin.close()
        if not (await asyncio.wait(waits[:1], timeout=self._time_to_drain()))[0]:
            child.kill()
        code = await waits[0]
        mark_process_dead(child.pid)  # type: ignore[no-untyped-call]
        line(child.pid).unlink(missing_ok=True)
        return child.pid, code

    def _time_to_drain(self) -> float:
        """A reload may have given the copies longer."""
        known = [self.settings.server]
        with suppress(ConfigError):
            known.append(self.load().server)
        return max(each.shutdown_delay + each.shutdown_timeout for each in known) + 15
