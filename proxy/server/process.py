"""One serving process, from its start to a signal."""

import asyncio
import gc
import resource
import signal
import socket
import sys
from contextlib import suppress

import structlog

from proxy.config.settings import Settings
from proxy.server.serving import serving
from proxy.server.sockets import url

log = structlog.get_logger(__name__)


async def serve(settings: Settings, sock: socket.socket, *, supervised: bool = False) -> None:
    """Serve until SIGTERM or SIGINT. A supervised process also stops when its input closes."""
    # Each stream takes a descriptor or two, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard % 2**63, 65_536)), hard))
    # Large prompts render in a thread, and the loop waits this long for it after each socket call.
    sys.setswitchinterval(0.001)
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task
    stopped = loop.create_future()
    started = False

    def stop() -> None:
        if not stopped.done():
            stopped.set_result(None)
            if not started:
                task.cancel()
        if supervised:
            loop.remove_reader(sys.stdin)

    def interrupt() -> None:
        stop()
        # A second Ctrl-C does not wait for the drain.
        loop.remove_signal_handler(signal.SIGINT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    loop.add_signal_handler(signal.SIGTERM, stop)
    loop.add_signal_handler(signal.SIGINT, interrupt)
    if supervised:
        loop.add_reader(sys.stdin, stop)
    with suppress(asyncio.CancelledError):
        async with serving(settings, sock) as gateway:
            started = True
            gc.freeze()  # What start-up made lives on, so collections need not walk it.
            # Requests leave few cycles, and each collection walks all that are under way.
            gc.set_threshold(20_000)
            log.info("listening", url=url(settings.server, sock), models=gateway.names())
            await asyncio.wait([stopped, gateway.failure], return_when=asyncio.FIRST_COMPLETED)
            if gateway.failure.done():
                raise gateway.failure.result()
            log.info("draining")
