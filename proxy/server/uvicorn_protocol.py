"""uvicorn's HTTP protocol, mended.

uvicorn times a connection only from a reply to the next byte, takes headers of any size, loses the
body of a request that offers an upgrade, spends a packet on a reply's headers alone and a timer on
each pause between requests, sends chunks to HTTP/1.0, and stops by cancelling its tasks.
"""

import asyncio
from collections.abc import Awaitable
from contextvars import Context
from typing import Any, cast

import httptools
from starlette.types import ASGIApp, Message, Receive, Scope
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from proxy.server.connection import CHUNKED, HANG_UP, TRANSPORT
from proxy.server.sockets import LAST_SECONDS

_CLOSE = b"connection", b"close"


class BoundedProtocol(HttpToolsProtocol):
    # Past 30 attributes, each instance would get a dictionary of its own, of 1.6 KB.
    __slots__ = (
        "_clock",
        "_head",
        "_idle_from",
        "_lost",
        "_offer",
        "_running",
        "_websocket",
        "scope",
        "url",
    )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._clock: asyncio.TimerHandle | None = None
        self._idle_from: float | None = None
        """Since when the connection has waited for a request's headers."""
        self._head: int | None = None
        """The bytes read while the current request's headers were unfinished."""
        self._offer = False
        """The request offers an upgrade, and will be read again without."""
        self._websocket = False
        """The offer was of a WebSocket, so the application may take the connection over."""
        self._running: RequestResponseCycle | None = None
        """uvicorn knows only the request that it read last, which may be queued behind this one."""
        super().connection_made(transport)
        self._lost: asyncio.Future[None] = self.loop.create_future()
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._clock:
            self._clock.cancel()
        if self._running:
            self._running.disconnected = True
            self._running.message_event.set()
        self._lost.set_result(None)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(LAST_SECONDS, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP.")
            return
        cycle = self.cycle
        unfinished = cycle and cycle.more_body and not cycle.response_complete
        if unfinished and len(cycle.body) > HIGH_WATER_LIMIT:
            self.flow.pause_reading()
        if self._head is not None:
            self._head += len(data)
            if self._head > (self.config.h11_max_incomplete_event_size or 0):
                self.send_400_response("The headers are too large.")

    def _parse(self, data: bytes) -> None:
        """The parser stops after headers that offer an upgrade, as Java's client does by default.
        The offer may be ignored (RFC 9110, 7.8), so a new parser gets the request without it."""
        while True:
            try:
                return self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as stop:
                method, version = self.parser.get_method(), self.parser.get_http_version()
                if method == b"CONNECT":
                    raise httptools.HttpParserError from None
                offer = dict(self.headers).get(b"upgrade", b"").lower()
                self._websocket = (method, version, offer) == (b"GET", "1.1", b"websocket")
                lines = [b"%b %b HTTP/%b" % (method, self.url, version.encode())]
                lines += [b"%b: %b" % pair for pair in self.headers if pair[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[stop.args[0] :]])
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._offer = self.parser.should_upgrade()
        if self._offer:
            return
        self._head = self._idle_from = None
        scope = cast("dict[str, object]", self.scope)
        scope[HANG_UP] = self._hang_up
        if self._websocket:
            scope[TRANSPORT], self._websocket = self.transport, False
        super().on_headers_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def on_body(self, body: bytes) -> None:
        """uvicorn would pause reading here, which is two system calls lost if the body is whole."""
        if not self.cycle.response_complete:
            self.cycle.body += body
            self.cycle.message_event.set()

    def on_message_complete(self) -> None:
        if not self._offer:
            super().on_message_complete()

    def _hang_up(self) -> asyncio.Future[None]:
        self.flow.resume_reading()  # It may be paused, and only a read finds the end.
        return self._lost

    def on_response_complete(self) -> None:
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():
            self.flow.resume_reading()
            self._start_clock()

    def _start_clock(self) -> None:
        self._idle_from = self.loop.time()
        if self._clock is None:
            self._look_in(self.timeout_keep_alive)

    def _look_in(self, seconds: float) -> None:
        self._clock = self.loop.call_later(seconds, self._look, context=Context())

    def _look(self) -> None:
        self._clock = None
        if self._idle_from is None:
            return
        if (left := self._idle_from + self.timeout_keep_alive - self.loop.time()) > 0.001:
            self._look_in(left)
        else:
            self.transport.close()


def with_writer(app: ASGIApp) -> ASGIApp:
    def serve(scope: Scope, receive: Receive, send: Any) -> Awaitable[None]:
        if scope["method"] != "POST":
            return app(scope, receive, send)
        cycle = send.__self__  # It goes to the responder.
        if scope["http_version"] == "1.1":
            scope[CHUNKED] = cycle.transport
        return app(scope, receive, _Writer(cycle).send)

    return serve


class _Writer:
    """Writes the responder's replies, whose headers go out with the first of the body. It spares
    them the checks that uvicorn's own `send` must make of any application's, header by header."""

    __slots__ = ("_cycle", "_head")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._head = cycle, b""

    async def send(self, message: Message) -> None:
        cycle = self._cycle
        if cycle.flow.write_paused and not cycle.disconnected:
            await cycle.flow.drain()
        if cycle.disconnected:
            return
        if not cycle.response_started:
            self._head = self._start(message["status"], message["headers"])
            return
        data, more = message["body"], message.get("more_body")
        if cycle.chunked_encoding:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            data += b"" if more else b"0\r\n\r\n"
        cycle.transport.write(self._head + data)
        self._head = b""
        if not more:
            cycle.response_complete = True
            cycle.message_event.set()
            if not cycle.keep_alive:
                cycle.transport.close()
            cycle.on_response()

    def _start(self, status: int, given: list[tuple[bytes, bytes]]) -> bytes:
        cycle = self._cycle
        headers = [*cycle.default_headers, *given]
        if _CLOSE in headers:
            cycle.keep_alive = False
        elif not cycle.keep_alive:
            headers.append(_CLOSE)
        if chunked := CHUNKED in cycle.scope and b"content-length" not in dict(given):
            headers.append((b"transfer-encoding", b"chunked"))
        block = b"\r\n".join(map(b": ".join, headers))
        if len(block.splitlines()) != len(headers):
            raise RuntimeError("A header holds a line break.")
        cycle.response_started, cycle.waiting_for_100_continue = True, False
        cycle.chunked_encoding = chunked
        return b"%b%b\r\n\r\n" % (STATUS_LINE[status], block)
