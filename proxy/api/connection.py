"""One HTTP exchange over ASGI: a bounded read, guarded writes, and a watch on the client.

From the moment the body is read, a hang-up interrupts the work, streaming or not. Starlette's
responses notice one only while streaming, and cancel the clean-up as well.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from starlette.types import Receive, Send

from proxy.config.server import Limits, ServerSettings
from proxy.core.errors import InvalidRequest, ProxyError

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LINGER = 2
_MAX_WARNINGS = 16
_MAX_PENDING = 64 * 1024


class ClientGone(ProxyError):
    """The client hung up or stopped reading, so nothing more is sent."""

    status = 499
    code = "client_gone"


class TooLarge(InvalidRequest):
    status = 413
    code = "request_too_large"


class TooSlow(InvalidRequest):
    status = 408
    code = "request_timeout"


class Connection:
    def __init__(
        self, receive: Receive, send: Send, request_id: str, server: ServerSettings, limits: Limits
    ) -> None:
        self._receive = receive
        self._send = send
        self._server = server
        self._limits = limits
        self._headers = [(b"x-request-id", request_id.encode())]
        self._now = asyncio.get_running_loop().time
        self._writing = asyncio.Lock()
        self._last_write = self._now()
        self._pending = b""
        self._flush_at = 0.0
        self._flusher: asyncio.Task[None] | None = None
        self._unread = True
        self._read_by = self._last_write + limits.receive_timeout
        self._scope: asyncio.Timeout | None = None
        self._interruption: ProxyError | None = None
        self.streamed = False
        """Set once the reply is known to be a stream, which lets keep-alives begin."""
        self.committed = False
        """The stream's status has gone out."""

    async def read(self, declared: str) -> bytes:
        limit = int(self._limits.body_mb * 2**20)
        parts, size = [], 0
        try:
            async with asyncio.timeout_at(self._read_by):
                while self._unread:
                    if size > limit or (declared.isdecimal() and float(declared) > limit):
                        break
                    parts.append(await self._next_part())
                    size += len(parts[-1])
        except TimeoutError:
            raise TooSlow("The body arrived too slowly (limits.receive_timeout).") from None
        if self._unread or size > limit:
            raise TooLarge(f"The body is over {self._limits.body_mb:g} MB (limits.body_mb).")
        return b"".join(parts)

    async def _next_part(self) -> bytes:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise ClientGone("The client hung up.")
        return bytes(message.get("body", b""))

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Run a block that `interrupt` can end, with that error raised from here."""
        watcher = asyncio.create_task(self._watch())
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        finally:
            self._scope = None
            watcher.cancel()

    def close(self) -> None:
        """Drop what waits to be sent. `end` must come first: a cancelled write loses its bytes."""
        if self._flusher:
            self._flusher.cancel()

    def interrupt(self, error: ProxyError) -> None:
        if self._scope is not None and self._interruption is None:
            self._interruption = error
            self._scope.reschedule(0)

    async def _watch(self) -> None:
        """Notice a hang-up or a stalled reader, and break long silences."""
        interval, patience = self._server.keep_alive_interval, self._limits.send_timeout
        while True:
            try:
                async with asyncio.timeout(min(interval, patience) / 4):
                    if (await self._receive())["type"] == "http.disconnect":
                        return self.interrupt(ClientGone("The client hung up."))
            except TimeoutError:
                silence = self._now() - self._last_write
                if self._writing.locked():
                    if silence > patience:
                        return self.interrupt(ClientGone("The client stopped reading."))
                elif self.streamed and silence >= interval:
                    self._pending += b": keep-alive\n\n"
                    self._flush_later()

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in list(dict.fromkeys(warnings))[:_MAX_WARNINGS]:
            text = warning.encode("unicode_escape")[:400].strip()
            if self.committed:
                self._pending += b": x-proxy-warning: %b\n\n" % text
            else:
                self._headers.append((b"x-proxy-warning", text))

    def hold(self, data: bytes) -> None:
        """Add to the next write."""
        self._pending += data

    async def write(self, data: bytes, *, urgent: bool) -> None:
        """Send more of the stream. Unless urgent, it may wait for the flush interval."""
        self._pending += data
        if urgent or len(self._pending) > _MAX_PENDING or self._now() >= self._flush_at:
            await self._flush()
        else:
            self._flush_later()

    def _flush_later(self) -> None:
        async def flush() -> None:
            await asyncio.sleep(self._flush_at - self._now())
            await self._flush()

        if self._flusher is None or self._flusher.done():
            self._flusher = asyncio.create_task(flush())

    async def _flush(self, more: bool = True) -> None:
        async with self._writing:
            while self._pending or not more:
                self._last_write = self._now()
                self._flush_at = self._last_write + self._server.flush_interval
                if not self.committed:
                    self.committed = True
                    await self._start(200, _STREAM_HEADERS)
                data, self._pending = self._pending, b""
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
                if not more:
                    return

    async def end(self, data: bytes) -> None:
        """Send the end of the stream."""
        self._pending += data
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.send_timeout):
                await self._flush(more=False)

    async def reply(self, status: int, body: bytes, *, retry: bool = True) -> None:
        """Send a whole JSON reply."""
        self.close()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if self._unread:
            headers.append((b"connection", b"close"))
        if not retry:
            headers.append((b"x-should-retry", b"false"))
        elif status in (429, 503):
            headers.append((b"retry-after", b"1"))
        elif status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.send_timeout):
                await self._start(status, headers)
                more = self._unread
                await self._send({"type": "http.response.body", "body": body, "more_body": more})
            if more:
                await self._linger()

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        headers = headers + self._headers
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _linger(self) -> None:
        """Discard a refused body while it keeps coming. Closing on it would reset the connection
        before the client reads why, and on HTTP/2 hypercorn would drop the other streams too.
        It also cannot close while its queue of parts is full."""

        async def discard() -> None:
            with suppress(ClientGone, TimeoutError):
                while self._unread:
                    async with asyncio.timeout(_LINGER):
                        await self._next_part()

        task = asyncio.create_task(discard())
        try:
            await asyncio.wait([task], timeout=max(self._read_by - self._now(), _LINGER))
            async with asyncio.timeout(self._limits.send_timeout):
                await self._send({"type": "http.response.body", "body": b""})
        finally:
            task.cancel()
