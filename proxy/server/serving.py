"""Serves the application on a socket, until told to stop and drained."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager, nullcontext
from contextvars import Context
from typing import Any

from proxy.app.gateway import Gateway
from proxy.config.files import Versions
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.server.generation import generation
from proxy.server.service import HEADER_BYTES, Service
from proxy.server.sockets import BACKLOG, LAST_SECONDS, listen


@asynccontextmanager
async def serving(settings: Settings, sock: socket.socket) -> AsyncIterator[Gateway]:
    """Serve one configuration during the block."""
    async with running(settings, {}, sock) as service:
        yield service.current.gateway


@asynccontextmanager
async def running(
    settings: Settings, files: Versions, sock: socket.socket
) -> AsyncIterator[Service]:
    """Serve during the block. Leaving it drains the open requests."""
    stop = asyncio.Event()
    prepare = _uvicorn if settings.server.http == "uvicorn" else _hypercorn
    async with aclosing(Service(await generation(settings, files), sock)) as service:
        listen(sock)
        server = asyncio.create_task(
            prepare(service, settings, sock.dup(), stop), context=Context()
        )
        try:
            yield service
        finally:
            await service.drain()
            stop.set()
            await asyncio.wait([server], timeout=4 * LAST_SECONDS)
            server.cancel()


def _hypercorn(
    app: Service, settings: Settings, sock: socket.socket, stop: asyncio.Event
) -> Coroutine[Any, Any, None]:
    from hypercorn.config import Config

    from proxy.server.hypercorn_protocol import serve

    config = Config()
    config.keep_alive_timeout = settings.limits.idle_timeout
    config.keep_alive_max_requests = 2**31
    config.h11_max_incomplete_size = HEADER_BYTES
    config.h2_max_concurrent_streams = 512  # Its scheduler fails at 1,000, cancelled ones included.
    config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn")
    return serve(app, config, sock, app.tls, stop)


def _uvicorn(
    app: Service, settings: Settings, sock: socket.socket, stop: asyncio.Event
) -> Coroutine[Any, Any, None]:
    try:
        import uvicorn

        from proxy.server.uvicorn_protocol import BoundedProtocol, with_writer
    except ImportError:
        sock.close()
        raise ConfigError('server.http = "uvicorn" needs the uvicorn extra installed') from None

    config = uvicorn.Config(
        with_writer(app),
        http=BoundedProtocol,
        h11_max_incomplete_event_size=HEADER_BYTES,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        reset_contextvars=True,
        backlog=BACKLOG,
        timeout_keep_alive=settings.limits.idle_timeout,
        timeout_graceful_shutdown=1,
    )
    config.load()
    config.ssl = app.tls
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]

    async def serve() -> None:
        task = asyncio.create_task(server.serve([sock]))
        await stop.wait()
        server.should_exit = True
        await task

    return serve()
