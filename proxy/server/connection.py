"""One HTTP exchange over ASGI: a bounded read, guarded writes, and a watch on the client.

From the moment the body is read, a hang-up interrupts the work, streaming or not. Starlette's
responses notice one only while streaming, and cancel the clean-up as well.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

from starlette.types import Receive, Send

from proxy.config.server import Limits, ServerSettings
from proxy.core.errors import ProxyError, Refused
from proxy.core.pace import interval
from proxy.server.budget import FREE_BYTES, Share

T = TypeVar("T")
HangUp: TypeAlias = Callable[[], "asyncio.Future[None]"]
"""Gives a future that is done once the client has gone. A task that waits for that would add 6% to
a short request's instructions."""
HANG_UP = "proxy.hang_up"
"""The key under which a server may offer one in the scope."""
TRANSPORT = "proxy.transport"
"""The key under which a server gives the connection of a request that asks for a WebSocket."""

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


async def discard(receive: Receive) -> None:
    """Drop all that the client sends, until it hangs up."""
    while (await receive())["type"] != "http.disconnect":
        pass


class ClientConnection:
    def __init__(
        self, receive: Receive, send: Send, request_id: str, server: ServerSettings, limits: Limits
    ) -> None:
        self._receive = receive
        self._send = send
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
        self._work: asyncio.Task[Any] | None = None
        """The task that `interrupt` ends."""
        self._ending: asyncio.Task[Any] | None = None
        """The one that writes the stream's last bytes, which only a stalled reader ends."""
        self._interruption: ProxyError | None = None
        self.streamed = False
        """Set once the reply is known to be a stream, which lets keep-alives begin."""
        self.keep_alive: Callable[[], bytes] | None = None
        """Gives what to send in place of a comment."""
        self.committed = False
        """The stream's status has gone out."""

    async def read(self, declared: str, share: Share) -> bytes:
        self._work = task = asyncio.current_task(self._loop)
        self._reading = True
        try:
            data = await self._gather(declared, share)
            self._reading = False
            if len(data) > FREE_BYTES and not await share.complete(data):
                await share.wait()
            return data
        except asyncio.CancelledError:
            if self._interruption is None or (task and task.uncancel()):
                raise
            raise self._interruption from None
        finally:
            self._work, self._reading = None, False

    async def _gather(self, declared: str, share: Share) -> bytes:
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
        return b"".join(parts)

    async def _next_part(self) -> bytes:
        message = await self._receive()
        self._unread = message.get("more_body", False)
        if message["type"] == "http.disconnect":
            raise ClientGone("The client hung up.")
        return bytes(message.get("body", b""))

    async def watch(self, work: Coroutine[Any, Any, T], hang_up: HangUp | None = None) -> T:
        """Do work that `interrupt` can end, with that error raised from here.

        It has a task of its own, so that a token does not resume every caller above it.
        """
        task = self._loop.create_task(work)
        self._work = task
        gone = hang_up() if hang_up else self._loop.create_task(discard(self._receive))
        gone.add_done_callback(self._hung_up)
        try:
            return await task
        except asyncio.CancelledError:
            if self._interruption is None:
                raise
            raise self._interruption from None
        finally:
            self._work = None
            gone.remove_done_callback(self._hung_up)
            if not hang_up:
                gone.cancel()

    def close(self) -> None:
        """Drop what waits to be sent. `end` must come first: a cancelled write loses its bytes."""
        if self._flusher:
            self._flusher.cancel()

    def interrupt(self, error: ProxyError) -> None:
        if self._work is not None and self._interruption is None:
            self._interruption = error
            self._work.cancel()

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
                self.interrupt(ClientGone("The client stopped reading."))
                if ending := self._ending:
                    self._ending = None
                    ending.cancel()
        elif self._work and self.streamed and silence >= self._server.keep_alive_interval:
            self._pending += (self.keep_alive and self.keep_alive()) or b": keep-alive\n\n"
            self._flush_later()

    def warn(self, warnings: Sequence[str]) -> None:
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

    def due(self) -> bool:
        """Whether to `flush` now. If not, what was added goes out after the flush interval."""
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
        self._ending = task = asyncio.current_task(self._loop)
        try:
            await self.flush(more=False)
        except asyncio.CancelledError:
            if self._ending or (task and task.uncancel()):
                raise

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
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.send_timeout):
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
