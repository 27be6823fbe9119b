"""Serves the application on a socket, until told to stop and drained."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from starlette.applications import Starlette

from proxy.api.responder import Responder
from proxy.app.gateway import Gateway
from proxy.app.routes import application
from proxy.config.server import ServerSettings
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError

_BACKLOG = 2048
_IDLE_SECONDS = 75  # Longer than load balancers keep an idle connection, so that they close first.


def bind(settings: Settings, port: int | None = None, *, shared: bool = False) -> socket.socket:
    """A socket that is not yet listening, so that clients are refused until the proxy is up."""
    host, port = settings.server.host, settings.server.port if port is None else port
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if shared:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Servers close a connection only once it is flushed, which a stalled reader never allows.
        patience = int(settings.limits.send_timeout * 1000) + 1000
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        message = (
            f"cannot listen on {host}:{port}: {error.strerror}; see server.host and server.port"
        )
        raise ConfigError(message) from None
    return sock


def url(settings: ServerSettings, sock: socket.socket) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.cert_file else 'http'}://{host}:{sock.getsockname()[1]}"


def check_tls(settings: ServerSettings) -> None:
    if settings.cert_file is None:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError:
        raise ConfigError(
            "server.cert_file and server.key_file must be a PEM certificate and its unencrypted key"
        ) from None


@asynccontextmanager
async def serving(settings: Settings, sock: socket.socket) -> AsyncIterator[Gateway]:
    """Serve during the block. Leaving it drains the open requests."""
    check_tls(settings.server)
    gateway = Gateway(settings)
    responder = Responder(gateway, settings)
    app = application(gateway, responder)
    stop = asyncio.Event()
    prepare = _uvicorn if settings.server.http == "uvicorn" else _hypercorn
    async with gateway.running():
        serve = prepare(app, settings.server, sock.dup(), stop)
        sock.listen(_BACKLOG)
        server = asyncio.create_task(serve)
        try:
            yield gateway
        finally:
            await responder.drain()
            stop.set()
            # hypercorn's own deadline does not hold on every version of Python.
            await asyncio.wait([server], timeout=2)
            server.cancel()


def _hypercorn(
    app: Starlette, settings: ServerSettings, sock: socket.socket, stop: asyncio.Event
) -> Coroutine[Any, Any, None]:
    from hypercorn.asyncio import serve
    from hypercorn.config import Config

    config = Config()
    config.bind = [f"fd://{sock.detach()}"]
    config.backlog = _BACKLOG
    config.keep_alive_timeout = _IDLE_SECONDS
    config.keep_alive_max_requests = 2**31
    config.h11_max_incomplete_size = 64 * 1024
    config.h2_max_concurrent_streams = 1024
    config.graceful_timeout = 1
    config.include_server_header = False
    config.errorlog = logging.getLogger("hypercorn")
    if settings.cert_file:
        config.certfile, config.keyfile = str(settings.cert_file), str(settings.key_file)
    return serve(app, config, shutdown_trigger=stop.wait, mode="asgi")  # type: ignore[arg-type]


def _uvicorn(
    app: Starlette, settings: ServerSettings, sock: socket.socket, stop: asyncio.Event
) -> Coroutine[Any, Any, None]:
    try:
        import httptools  # noqa: F401
        import uvicorn
    except ImportError:
        sock.close()
        raise ConfigError('server.http = "uvicorn" needs the uvicorn extra installed') from None

    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=1,
        ssl_certfile=settings.cert_file,
        ssl_keyfile=settings.key_file,
    )
    server = uvicorn.Server(config)
    server.capture_signals = nullcontext  # type: ignore[method-assign,assignment]

    async def serve() -> None:
        task = asyncio.create_task(server.serve([sock]))
        await stop.wait()
        server.should_exit = True
        await task

    return serve()
