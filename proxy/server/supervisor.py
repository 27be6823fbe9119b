"""`[server] workers = N`: N copies of the command, on sockets that share one port.

The kernel spreads connections over the sockets. The copies write their metrics to one folder, so
any of them reports the sum. A copy that dies is replaced; all stop when the supervisor does,
however it ends, because their standard input closes.
"""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import structlog
from prometheus_client.multiprocess import mark_process_dead

from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.server.sockets import bind
from proxy.telemetry.export import exporting

log = structlog.get_logger(__name__)

_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_SOCKET = "_PROXY_SOCKET"


def inherited_socket() -> socket.socket | None:
    """The socket that a supervisor gave this process, if it has one."""
    if (descriptor := os.environ.pop(_SOCKET, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    return socket.socket(fileno=int(descriptor))


def report(error: ConfigError) -> None:
    """Leave a start-up error for the supervisor, which shows it once for all copies."""
    Path(os.environ[_FOLDER], f"{os.getpid()}.error").write_text(str(error), encoding="utf-8")


async def supervise(settings: Settings, arguments: Sequence[str]) -> None:
    with ExitStack() as stack:
        with bind(settings) as probe:  # Unshared, so that a port in use is an error.
            port = probe.getsockname()[1]
        folder = os.environ[_FOLDER] = stack.enter_context(TemporaryDirectory(prefix="proxy-"))
        stack.enter_context(exporting(settings.telemetry, traces=False))
        stop = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        copies = [
            _keep_running(settings, port, arguments, Path(folder), stop)
            for _ in range(settings.server.workers)
        ]
        for message in await asyncio.gather(*copies):
            if message:
                raise ConfigError(message)


async def _keep_running(
    settings: Settings, port: int, arguments: Sequence[str], folder: Path, stop: asyncio.Event
) -> str | None:
    """Run one copy until `stop`. If it cannot start, stop them all and return why."""
    while not stop.is_set():
        with bind(settings, port, shared=True) as sock:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "proxy", *arguments),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[sock.fileno()],
                env=os.environ | {_SOCKET: str(sock.fileno())},
            )
        waits = [asyncio.create_task(child.wait()), asyncio.create_task(stop.wait())]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        waits[1].cancel()
        assert child.stdin
        child.stdin.close()
        deadline = settings.server.shutdown_delay + settings.server.shutdown_timeout + 15
        if not (await asyncio.wait(waits[:1], timeout=deadline))[0]:
            child.kill()
        code = await waits[0]
        mark_process_dead(child.pid)  # type: ignore[no-untyped-call]
        with suppress(FileNotFoundError):
            message = (folder / f"{child.pid}.error").read_text(encoding="utf-8")
            stop.set()
            return message
        if not stop.is_set():
            log.error("server process died", pid=child.pid, code=code)
            await asyncio.sleep(1)
    return None
