"""One HTTP exchange over ASGI: a bounded read, guarded writes, and a watch on the client.

From the moment the body is read, a hang-up interrupts the work, streaming or not. Starlette's
responses notice one only while streaming, and cancel the clean-up as well.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from starlette.types import Receive, Send

from proxy.config.server import Limits, ServerSettings
from proxy.core.errors import ProxyError, Refused
from proxy.core.pace import interval
from proxy.server.budget import FREE_BYTES, Share

HangUp: TypeAlias = Callable[[], "asyncio.Future[None]"]
"""Gives a future that is done once the client has gone. A task that waits for that would add 6% to
a short request's instructions."""
HANG_UP = "proxy.hang_up"
"""The key under which a server may offer one in the scope."""
TRANSPORT = "proxy.transport"
"""The key under which a server gives the connection of a request that asks for a WebSocket."""
CHUNKED = "proxy.chunked"
"""The key under which a server may give the connection of a reply that it sends in HTTP/1.1's
chunks. Those have no state, so a stream's middle can be written straight to it."""

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LINGER = 2
_MAX_COMMENTS = 64
_WARNING_BYTES = 2048
"""For the warnings among the headers. nginx takes 4 KB of headers in all."""
_MAX_PENDING = 64 * 1024


class ClientGone(ProxyError):
    """The client hung up or stopped reading, so nothing more is sent."""

    status = 499
    code = "client_gone"


def untrace(error: BaseException | None) -> None:
    """An error's frames refer back to it. They would keep the request, which may take megabytes,
    until the next garbage collection."""
    while error is not None:
        error.__traceback__ = error.__cause__ = None
        error.__context__, error = None, error.__context__


async def discard(receive: Receive) -> None:
    """Drop all that the client sends, until it hangs up."""
    while (await receive())["type"] != "http.disconnect":
        pass


class ClientConnection:
    """It belongs to the task that makes it. Within `with connection`, that task can be interrupted:
    it is cancelled, and the block raises the reason."""

    def __init__(
        self,
        receive: Receive,
        send: Send,
        request_id: str,
        server: ServerSettings,
        limits: Limits,
        chunked: asyncio.WriteTransport | None = None,
    ) -> None:
        self._receive = receive
        self._send, self._chunked = send, chunked
        self._server = server
        self._limits = limits
        self._headers = [(b"x-request-id", request_id.encode())]
        self._warned = 0
        self._loop = asyncio.get_running_loop()
        self._now = self._loop.time
        self._sending = False
        self._quiet_from = self._now()
        """No write has begun since. A write clears it, and the next check sets it again."""
        self.interval = interval(server.flush_interval)
        self._pending = b""
        self._flush_at = 0.0
        self._flusher: asyncio.Task[None] | None = None
        self._unread = True
        self._read_by = self._quiet_from + limits.receive_timeout
        self._reading = False
        """The client's time for the body is running."""
        self._task = asyncio.current_task(self._loop)
        self._interruptible = False
        self._ending = False
        """The last bytes are being written, which only a stalled reader interrupts."""
        self._gone: asyncio.Future[None] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._interruption: ProxyError | None = None
        self.streamed = False
        """Set once the reply is known to be a stream, which lets keep-alives begin."""
        self.keep_alive: Callable[[], bytes] | None = None
        """Gives what to send in place of a comment."""
        self.committed = False
        """The stream's status has gone out."""

    def __enter__(self) -> None:
        self._interruptible = True

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._interruptible = self._reading = False
        if self._gone is not None:
            self._gone.remove_done_callback(self._hung_up)
            self._gone = None
        if self._listener is not None:
            self._listener.cancel()
        if self._interruption is not None and self._task:
            self._task.uncancel()
            try:
                if kind is asyncio.CancelledError:
                    raise self._interruption from None
            finally:
                self._interruption = None

    async def read(self, declared: str, share: Share) -> bytes:
        self._reading = True
        limit = self._limits.body_mb * 2**20
        expected = float(declared) if declared.isdecimal() else 0
        parts, size = [], 0
        while self._unread and size <= limit and expected <= limit:
            if size > FREE_BYTES and not share.arrived(size, int(expected)):
                self._reading = False  # This time is not the client's.
                self._read_by += await share.wait()
                self._reading = True
            parts.append(await self._next_part())
            size += len(parts[-1])
        if self._unread or size > limit:
            message = f"The body is over {self._limits.body_mb:g} MB (limits.body_mb)."
            raise Refused(413, "request_too_large", message)
        self._reading = False
        data = b"".join(parts)
        parts.clear()
        if size > FREE_BYTES and not await share.complete(data):
            await share.wait()
        return data

    async def _next_part(self) -> bytes:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise ClientGone("The client hung up.")
        return bytes(message.get("body", b""))

    def watch(self, hang_up: HangUp | None) -> None:
        """For the rest of the block, a client that hangs up interrupts it."""
        if hang_up:
            self._gone = hang_up()
        else:
            self._gone = self._listener = self._loop.create_task(discard(self._receive))
        self._gone.add_done_callback(self._hung_up)

    def close(self) -> None:
        """Drop what waits to be sent. `end` must come first: a cancelled write loses its bytes."""
        if self._flusher:
            self._flusher.cancel()
            self._flusher = None  # Its error would refer back to this, and keep the whole request.

    def interrupt(self, reason: ProxyError) -> None:
        if not self._ending:
            self._cancel(reason)

    def _cancel(self, reason: ProxyError) -> None:
        if self._task and self._interruptible and self._interruption is None:
            self._interruption = reason
            self._task.cancel()

    def _hung_up(self, _: object) -> None:
        self.interrupt(ClientGone("The client hung up."))

    def check(self) -> None:
        """Drop a sender or a reader that has stalled, and break a long silence."""
        now = self._now()
        self._quiet_from = self._quiet_from or now
        silence = now - self._quiet_from
        if self._reading:
            if now > self._read_by:
                message = "The body arrived too slowly (limits.receive_timeout)."
                self.interrupt(Refused(408, "request_timeout", message))
        elif self._sending:
            if silence > self._limits.send_timeout:
                self._cancel(ClientGone("The client stopped reading."))
        elif self._interruptible and self.streamed and silence >= self._server.keep_alive_interval:
            self._pending += (self.keep_alive and self.keep_alive()) or b": keep-alive\n\n"
            self._flush_later()

    def warn(self, warnings: Sequence[str]) -> None:
        if not warnings:
            return
        untold = 0
        for place, warning in enumerate(dict.fromkeys(warnings)):
            text = warning.encode("unicode_escape")[:400].strip()
            size = len(b"x-proxy-warning: \r\n") + len(text)
            if not self.committed and self._warned + size <= _WARNING_BYTES:
                self._warned += size
                self._headers.append((b"x-proxy-warning", text))
                continue
            untold += not self.committed
            if self.streamed and place < _MAX_COMMENTS:
                self._pending += b": x-proxy-warning: %b\n\n" % text
        if untold:
            self._headers.append((b"x-proxy-warning", b"%d more did not fit here" % untold))

    def add(self, data: bytes) -> None:
        """Add to the stream's next write."""
        self._pending += data

    def push(self, data: bytes) -> bool:
        """Add `data`, and write at once if that needs no waiting. If not, `flush` must follow."""
        wire, data = self._chunked, self._pending + data
        idle = wire and not (self._sending or wire.get_write_buffer_size() or wire.is_closing())
        if not (wire and idle and data and self.committed):
            self._pending = data
            return not data
        wire.write(b"%x\r\n%b\r\n" % (len(data), data))
        self._pending, self._quiet_from = b"", 0.0
        if self.interval:
            self._flush_at = self._now() + self.interval
        return True

    def due(self) -> bool:
        """Whether to `push` now. If not, what is added goes out after the flush interval."""
        if self._now() >= self._flush_at or len(self._pending) > _MAX_PENDING:
            return True
        self._flush_later()
        return False

    def _flush_later(self) -> None:
        async def flush() -> None:
            await asyncio.sleep(self._flush_at - self._now())
            if not self._sending:  # Otherwise that write takes these bytes too.
                await self.flush()

        if self._flusher is None or self._flusher.done():
            self._flusher = self._loop.create_task(flush())

    async def flush(self, more: bool = True) -> None:
        if self._sending and self._flusher:
            await asyncio.wait([self._flusher])
        self._sending = True
        try:
            while self._pending or not more:
                self._quiet_from = 0.0
                if self.interval:
                    self._flush_at = self._now() + self.interval
                if not self.committed:
                    self.committed = True
                    await self._start(200, _STREAM_HEADERS)
                data, self._pending = self._pending, b""
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
                if not more:
                    return
        finally:
            self._sending = False

    async def end(self, data: bytes) -> None:
        """Send the end of the stream."""
        self._pending += data
        self._ending = True
        with suppress(ClientGone), self:
            await self.flush(more=False)

    async def reply(self, status: int, body: bytes, *, retry: bool = True, after: int = 1) -> None:
        """Send a whole JSON reply."""
        self.close()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if self._unread:
            headers.append((b"connection", b"close"))
        if not retry:
            headers.append((b"x-should-retry", b"false"))
        elif status in (429, 503):
            headers.append((b"retry-after", b"%d" % after))
        elif status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        more = self._unread
        self._ending = self._sending = True
        self._quiet_from = 0.0
        with suppress(ClientGone, TimeoutError):
            with self:
                await self._start(status, headers)
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
            if more:
                await self._linger()

    def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> Awaitable[None]:
        headers = headers + self._headers
        return self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _linger(self) -> None:
        """Discard a refused body while it keeps coming. Closing on it would reset the connection
        before the client reads why, and on HTTP/2 hypercorn would drop the other streams too.
        It also cannot close while its queue of parts is full."""

        async def discard_body() -> None:
            with suppress(ClientGone, TimeoutError):
                while self._unread:
                    async with asyncio.timeout(_LINGER):
                        await self._next_part()

        task = asyncio.create_task(discard_body())
        try:
            await asyncio.wait([task], timeout=max(self._read_by - self._now(), _LINGER))
            async with asyncio.timeout(self._limits.send_timeout):
                await self._send({"type": "http.response.body", "body": b""})
        finally:
            task.cancel()
