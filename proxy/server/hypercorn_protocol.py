"""hypercorn's connections, mended, and a listener for them.

hypercorn keeps a connection that the client has closed until it has also been idle, takes a socket
that timed out for a fault of the application, and stops by cancelling its tasks.
"""

import asyncio
import socket
import ssl
from contextlib import suppress
from functools import partial
from typing import Any

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.server.connection import TRANSPORT, discard
from proxy.server.sockets import BACKLOG, LAST_SECONDS


class _Connection(TCPServer):
    _ended = False
    """The client will send no more."""

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData):
            async with self.send_lock:
                try:
                    self.writer.write(event.data)
                    await self.writer.drain()
                except (OSError, RuntimeError):
                    await self.protocol.handle(Closed())
        elif not (self._ended and isinstance(event, Updated)):
            await super().protocol_send(event)

    async def _read_data(self) -> None:
        await super()._read_data()
        self._ended = True
        await self.idle_task.stop()

    async def _close(self) -> None:
        with suppress(OSError):
            await super()._close()


def _mended(app: ASGIApp) -> Any:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":  # It goes to the responder, which reads its body.
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await _as_http(app, scope, send)
        else:
            await app(scope, receive, partial(_send_and_discard, receive, send))

    return serve


async def _send_and_discard(receive: Receive, send: Send, message: Message) -> None:
    """hypercorn never closes a connection whose body is left unread, as probes and preflights leave
    it."""
    if message["type"] != "http.response.body" or message.get("more_body"):
        return await send(message)
    task = asyncio.create_task(discard(receive))
    try:
        await send(message)
    finally:
        task.cancel()


async def _as_http(app: ASGIApp, scope: Scope, send: Send) -> None:
    """An offer of a WebSocket is a GET, whose connection the application may take over."""
    messages = asyncio.Queue[Message]()
    messages.put_nowait({"type": "http.request"})
    scope = {**scope, "type": "http", "method": "GET"}
    if scope["http_version"] == "1.1":
        scope[TRANSPORT] = scope["state"][TRANSPORT]
    await app(scope, messages.get, lambda x: send({**x, "type": f"websocket.{x['type']}"}))


async def serve(
    app: ASGIApp,
    config: Config,
    sock: socket.socket,
    tls: ssl.SSLContext | None,
    stop: asyncio.Event,
) -> None:
    loop, context = asyncio.get_running_loop(), WorkerContext(None)
    wrapped = ASGIWrapper(_mended(app))
    connections: dict[asyncio.Task[Any], asyncio.StreamWriter] = {}

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        connections[task] = writer
        state = {TRANSPORT: writer.transport}
        try:
            # Python 3.11 logs an error if this task ends as cancelled.
            with suppress(asyncio.CancelledError):
                await _Connection(wrapped, loop, config, context, state, reader, writer)
        finally:
            del connections[task]

    # Made anew, the socket knows that it is TCP, which asyncio asks before it sets TCP_NODELAY.
    sock = socket.socket(fileno=sock.detach())
    listener = await asyncio.start_server(connected, sock=sock, backlog=BACKLOG, ssl=tls)
    try:
        await stop.wait()
    finally:
        listener.close()
    await context.terminated.set()
    if connections:
        await asyncio.wait(connections, timeout=LAST_SECONDS)
    for writer in connections.values():
        writer.transport.abort()
    if connections:
        await asyncio.wait(connections, timeout=LAST_SECONDS)
    for task in connections:
        task.cancel()
