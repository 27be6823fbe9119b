"""Serves the application on a socket, until told to stop and drained."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing, asynccontextmanager, nullcontext
from typing import Any

from starlette.routing import Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.app.gateway import Gateway
from proxy.config.files import Versions
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.server.connection import discard
from proxy.server.generation import generation
from proxy.server.service import Service
from proxy.server.sockets import BACKLOG, listen

_HEADER_BYTES = 64 * 1024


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
        server = asyncio.create_task(prepare(service, settings, sock.dup(), stop))
        try:
            yield service
        finally:
            await service.drain()
            stop.set()
            # hypercorn's own deadline does not hold on every version of Python.
            await asyncio.wait([server], timeout=2)
            server.cancel()


def _hypercorn(
    app: Service, settings: Settings, sock: socket.socket, stop: asyncio.Event
) -> Coroutine[Any, Any, None]:
    from hypercorn.asyncio import serve
    from hypercorn.config import Config

    config = Config()
    config.bind = [f"fd://{sock.detach()}"]
    config.backlog = BACKLOG
    config.keep_alive_timeout = settings.limits.idle_timeout
    config.keep_alive_max_requests = 2**31
    config.h11_max_incomplete_size = _HEADER_BYTES
    config.h2_max_concurrent_streams = 512  # Its scheduler fails at 1,000, cancelled ones included.
    config.graceful_timeout = 1
    config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn")
    if settings.server.cert_file:
        config.certfile = str(settings.server.cert_file)
        config.keyfile = str(settings.server.key_file)
        config.create_ssl_context = lambda: app.tls  # type: ignore[method-assign]
    return serve(_discarding(app), config, shutdown_trigger=stop.wait, mode="asgi")  # type: ignore[arg-type]


def _discarding(app: ASGIApp) -> ASGIApp:
    """hypercorn never closes a connection whose body is left unread, as probes and preflights leave
    it. Every POST goes to the responder, which reads it."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_discard(message: Message) -> None:
            if message["type"] != "http.response.body" or message.get("more_body"):
                return await send(message)
            task = asyncio.create_task(discard(receive))
            try:
                await send(message)
            finally:
                task.cancel()

        # The call for the lifespan never returns, and would keep the first generation alive.
        target = Router() if scope["type"] == "lifespan" else app
        await target(scope, receive, send if scope.get("method") == "POST" else send_and_discard)

    return serve


def _uvicorn(
    app: Service, settings: Settings, sock: socket.socket, stop: asyncio.Event
) -> Coroutine[Any, Any, None]:
    try:
        import uvicorn

        from proxy.server.uvicorn_protocol import BoundedProtocol
    except ImportError:
        sock.close()
        raise ConfigError('server.http = "uvicorn" needs the uvicorn extra installed') from None

    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        h11_max_incomplete_event_size=_HEADER_BYTES,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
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
