"""uvicorn's HTTP protocol, mended.

uvicorn times a connection only from a reply to the next byte, takes headers of any size, loses the
body of a request that offers an upgrade, spends a packet on a reply's headers alone, and stops by
cancelling its tasks.
"""

import asyncio
from typing import cast

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from proxy.server.connection import HANG_UP, TRANSPORT
from proxy.server.sockets import LAST_SECONDS


class BoundedProtocol(HttpToolsProtocol):
    # Past 30 attributes, each instance would get a dictionary of its own, of 1.6 KB.
    __slots__ = ("_deadline", "_head", "_lost", "_offer", "_websocket", "headers", "scope", "url")

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._deadline: asyncio.TimerHandle | None = None
        self._head: int | None = None
        """The bytes read while the current request's headers were unfinished."""
        self._offer = False
        """The request offers an upgrade, and will be read again without."""
        self._websocket = False
        """The offer was of a WebSocket, so the application may take the connection over."""
        super().connection_made(transport)
        self._lost: asyncio.Future[None] = self.loop.create_future()
        self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        self._lost.set_result(None)
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(LAST_SECONDS, self.transport.abort)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self._parse(data)
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP.")
            return
        if self.cycle is None or self.cycle.response_complete:
            self._start_clock()
        elif self.cycle.more_body and len(self.cycle.body) > HIGH_WATER_LIMIT:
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
        self._head = None
        self._stop_clock()
        scope = cast("dict[str, object]", self.scope)
        scope[HANG_UP] = self._hang_up
        if self._websocket:
            scope[TRANSPORT], self._websocket = self.transport, False
        super().on_headers_complete()
        if self.scope["method"] == "POST":
            self.cycle.transport = cast(asyncio.Transport, _Corked(self.cycle))

    def on_body(self, body: bytes) -> None:
        """uvicorn would pause reading here, which is two system calls lost if the body is whole."""
        if not self.cycle.response_complete:
            self.cycle.body += body
            self.cycle.message_event.set()

    def on_message_complete(self) -> None:
        if not self._offer:
            super().on_message_complete()

    def _hang_up(self) -> asyncio.Future[None]:
        self.flow.resume_reading()  # A large body pauses it, and only a read finds the end.
        return self._lost

    def _start_clock(self) -> None:
        if self._deadline is None:
            self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _stop_clock(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


class _Corked:
    """Stands in for a reply's transport until the headers can go out with the first of the body,
    which the responder sends straight after them. That saves a write for each reply, and about 3%
    of a short request's instructions."""

    __slots__ = ("_cycle", "_headers", "_transport")

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle, self._transport = cycle, cycle.transport
        self._headers = b""

    def write(self, data: bytes) -> None:
        if self._headers:
            self._cycle.transport = self._transport
        elif self._cycle.response_started:
            self._headers = data
            return
        self._transport.write(self._headers + data)

    def __getattr__(self, name: str) -> object:
        return getattr(self._transport, name)
