"""hypercorn's connections, mended, and a listener for them.

hypercorn keeps a connection that the client has closed until it has also been idle, takes a socket
that timed out for a fault of the application, stops by cancelling its tasks, and starts two tasks
to time each pause between requests.
"""

import asyncio
import socket
import ssl
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.server.connection import CHUNKED, HANG_UP, TRANSPORT, discard, untrace
from proxy.server.sockets import BACKLOG, LAST_SECONDS


class _Connection(TCPServer):
    _idle: asyncio.TimerHandle | None = None
    _first = True
    _head = b""
    """A reply's headers wait for the first of its body, which follows at once, to save a write."""

    async def run(self) -> None:
        self._gone: asyncio.Future[None] = self.loop.create_future()
        """The client will send no more."""
        self.state |= {TRANSPORT: self.writer.transport, HANG_UP: self._hang_up}
        try:
            await super().run()
        finally:
            untrace(self.reader.exception())  # A write that failed has put its request's frames in.

    async def protocol_send(self, event: Event) -> None:
        if isinstance(event, RawData):
            if not self._head and event.data.startswith(b"HTTP/1.1 200 "):
                self._head = event.data
            elif data := self._head + event.data:
                self._head = b""
                await self._write(data)
        elif not isinstance(event, Updated):
            await super().protocol_send(event)
        elif event.idle and not self._gone.done():
            seconds = 0 if self.context.terminated.is_set() else self.config.keep_alive_timeout
            self._stop_clock()
            self._idle = self.loop.call_later(seconds, self.close_if_idle, context=Context())
        else:
            self._stop_clock()
            if self._first:
                self._first = False
                await self.idle_task.stop()  # It times the wait for the first request.

    async def _write(self, data: bytes) -> None:
        async with self.send_lock:
            try:
                self.writer.write(data)
                await self.writer.drain()
            except (OSError, RuntimeError):
                self._lose()
                await self.protocol.handle(Closed())

    def _hang_up(self) -> asyncio.Future[None]:
        return self._gone

    def close_if_idle(self) -> None:
        if self._idle:
            self._stop_clock()
            self._task_group.spawn(self._initiate_server_close)

    def _stop_clock(self) -> None:
        if self._idle:
            self._idle.cancel()
            self._idle = None

    def _lose(self) -> None:
        self._stop_clock()
        if not self._gone.done():
            self._gone.set_result(None)

    async def _read_data(self) -> None:
        try:
            await super()._read_data()
        finally:
            self._lose()
        await self.idle_task.stop()

    async def _close(self) -> None:
        with suppress(OSError):
            await super()._close()


def _mended(app: ASGIApp) -> Any:
    def serve(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("method") == "POST":  # It goes to the responder, which reads its body.
            if scope["http_version"] == "1.1":  # In HTTP/2, one stream can end alone.
                scope[HANG_UP], scope[CHUNKED] = scope["state"][HANG_UP], scope["state"][TRANSPORT]
            return app(scope, receive, send)
        if scope["type"] == "websocket":
            return _as_http(app, scope, send)
        return app(scope, receive, partial(_send_and_discard, receive, send))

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
    connections: dict[asyncio.Task[Any], _Connection] = {}

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.current_task()
        assert task
        connections[task] = made = _Connection(wrapped, loop, config, context, {}, reader, writer)
        try:
            # Python 3.11 logs an error if this task ends as cancelled.
            with suppress(asyncio.CancelledError):
                await made.run()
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
    for connection in connections.values():
        connection.close_if_idle()
    if connections:
        await asyncio.wait(connections, timeout=LAST_SECONDS)
    for connection in connections.values():
        connection.writer.transport.abort()
    if connections:
        await asyncio.wait(connections, timeout=LAST_SECONDS)
    for task in connections:
        task.cancel()
