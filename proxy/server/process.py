"""One serving process, from its start to a signal."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import count

import structlog

from proxy.config.settings import Settings
from proxy.core.collector import COLLECTOR, map_large_blocks
from proxy.server.copies import answering
from proxy.server.reload import Reloader, Source
from proxy.server.serving import running
from proxy.server.sockets import url
from proxy.server.status import snapshot

log = structlog.get_logger(__name__)

_COLLECT_EVERY = 64


async def serve(
    settings: Settings, source: Source, sock: socket.socket, *, supervised: bool = False
) -> None:
    """Serve until SIGTERM or SIGINT, and reload on SIGHUP. A supervised process also reloads when
    its input has a byte, and stops when that closes."""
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
    gc.freeze()  # The imports live on, so collections need not walk them. The rest may be replaced.
    gc.set_threshold(20_000)  # Requests leave few cycles, and a collection walks all that are open.
    map_large_blocks()
    reloader = Reloader(source)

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
    loop.add_signal_handler(signal.SIGHUP, reloader.ask)
    if supervised:
        loop.add_reader(sys.stdin, lambda: reloader.ask() if os.read(0, 4096) else stop())
    with suppress(asyncio.CancelledError):
        async with AsyncExitStack() as stack:
            service = await stack.enter_async_context(running(settings, source.files, sock))
            if supervised:
                await stack.enter_async_context(
                    answering(lambda: snapshot(service.current.gateway))
                )
            started = True
            service.after_retiring = partial(_collect, count(1))
            failure, models = service.current.gateway.failure, service.current.gateway.names()
            log.info("listening", url=url(settings.server, sock), models=models)
            chores = [asyncio.create_task(x) for x in (reloader.run(service), COLLECTOR.run())]
            try:
                await asyncio.wait([stopped, failure], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for chore in chores:
                    chore.cancel()
                await asyncio.wait(chores)
            if failure.done():
                raise failure.result()
            log.info("draining")


def _collect(retired: Iterator[int], large: bool) -> None:
    """Free what reloads have replaced, which is too old for the usual collections. That
    holds up every stream for a moment, so small things wait until there are several."""
    if next(retired) % _COLLECT_EVERY == 0 or large:
        COLLECTOR.release_memory()
