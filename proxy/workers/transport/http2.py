"""A lean reader for gRPC's server streams, on an asyncio protocol (RFC 9113, client side only).

grpcio hands each message over from a thread of its own, which costs more than all else that the
proxy does for a token, and so do the state machines of the HTTP/2 libraries. So frames are read
here; only header compression is left to a library.

A stream's window reopens only once its messages have been read, so a slow reader holds its worker
back. A call that the server did not process is sent again, on a new connection if need be. A
connection with many streams that all rest is read only now and then, since most of a token's cost
is the wake-up.
"""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Mapping
from typing import cast

import hpack

from proxy.core.errors import ProxyError, Unavailable, WorkerFailed
from proxy.workers.transport.endpoint import CLOSED, MAX_MESSAGE, Endpoint, cause
from proxy.workers.transport.hpack_blocks import MAX_BLOCK, NO_TABLE, BlockDecoder, literals
from proxy.workers.transport.inbox import NEARLY_FULL, PAUSES, TURNED_AWAY, WINDOW, Inbox, Verdict

_DATA, _HEADERS, _, _RESET, _SETTINGS, _PUSH, _PING, _GOAWAY, _WINDOW, _CONTINUATION = range(10)
_END_STREAM = _ACK = 0x1
_END_HEADERS, _PADDED, _PRIORITY = 0x4, 0x8, 0x20
_ENABLE_PUSH, _MAX_STREAMS, _INITIAL_WINDOW = 2, 3, 4
_REFUSED, _CANCEL = 7, 8
_FRAME_SIZE = 16_384
_LARGEST = 2**31 - 1
_NAP = 0.01
_CROWD = 8
"""With fewer streams a nap saves hardly a wake-up, and it holds back the end of each reply."""
_NOTHING = memoryview(b"")
_HEAD = struct.Struct(">IBI")  # The length and the type share the first word.
_WORD = struct.Struct(">I")
_PREFIX = struct.Struct(">BI")
_HEAD_AND_PREFIX = struct.Struct(">5sIIB")
_HEADS = [_HEAD.pack((size + 5) << 8 | _DATA, 0, 0)[:5] for size in range(256)]
"""How a frame starts that holds just one message, by that message's size."""


def _frame(kind: int, flags: int, stream: int, payload: bytes | memoryview = b"") -> bytes:
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class Channel:
    def __init__(self, endpoint: Endpoint, verdict: Verdict) -> None:
        self.endpoint = endpoint
        self.verdict = verdict
        self.connections: set[_Connection] = set()
        self._current: _Connection | None = None
        self._closed = False
        self.tls = endpoint.tls_context("h2") if endpoint.tls else None
        self._blocks: dict[str, bytes] = {}
        """The headers that all calls of a method have."""

    @property
    def dropped(self) -> bool:
        return self._current is None or self._current.retired or self._current.dialling

    def stream(
        self, method: str, request: bytes, headers: Mapping[str, str], joinable: bytes
    ) -> LeanStream:
        if (block := self._blocks.get(method)) is None:
            common = {
                ":method": "POST",
                ":scheme": "https" if self.endpoint.tls else "http",
                ":path": method,
                ":authority": self.endpoint.authority,
                "content-type": "application/grpc",
                "te": "trailers",
            }
            block = self._blocks[method] = NO_TABLE + literals(common | self.endpoint.headers)
        if headers:
            block += literals(headers)
        call = LeanStream(block, _PREFIX.pack(0, len(request)) + request, joinable)
        self.send(call)
        return call

    def resend(self, call: LeanStream) -> None:
        call.connection = None
        if call.request is None or (pause := next(call.pauses, None)) is None:
            call.end(Unavailable(TURNED_AWAY))
        else:
            asyncio.get_running_loop().call_later(pause, self.send, call)

    def send(self, call: LeanStream) -> None:
        if call.request is None:
            return  # It was cancelled during its pause.
        if self._closed:
            call.end(Unavailable(CLOSED))
            return
        if self._current is None or self._current.retired:
            self._current = _Connection(self)
        self._current.enqueue(call)

    async def aclose(self) -> None:
        self._closed = True
        for connection in list(self.connections):
            connection.abort(Unavailable(CLOSED))


class LeanStream(Inbox):
    def __init__(self, block: bytes, body: bytes, joinable: bytes) -> None:
        super().__init__(joinable)
        self.request: tuple[bytes, bytes] | None = block, body
        """Kept until the server answers, in case it must be sent again."""
        self.pauses = iter(PAUSES)
        self.connection: _Connection | None = None
        self.id = 0
        self.unsent = _NOTHING
        self.window = 0
        self.headers: dict[str, str] = {}
        self._partial = bytearray()

    def cancel(self) -> None:
        if not self._ended:
            self._fail(Unavailable("The call was cancelled."))

    def take(self, message: bytes) -> bool:
        """A whole message, without its prefix. False if it needs the care of `receive`."""
        if self._partial or (owed := self._owed + len(message) + 5) > NEARLY_FULL:
            return False
        self._owed = owed
        self.waiting.append(message)
        if self._reader is not None and not self._resting:
            self._wake()
        return True

    def receive(self, data: bytes, cost: int) -> None:
        self._owed += cost
        if self._owed > WINDOW:
            self._fail(WorkerFailed("The worker ignored HTTP/2's flow control."))
            return
        self._reassemble(data)
        if not self._resting or self._owed > NEARLY_FULL:
            self._wake()

    def _reassemble(self, data: bytes) -> None:
        partial = self._partial
        partial += data
        while len(partial) >= 5:
            compressed, size = _PREFIX.unpack_from(partial)
            if compressed or size > MAX_MESSAGE:
                self._fail(WorkerFailed("The worker's message is compressed or too large."))
                return
            if len(partial) < 5 + size:
                break
            self.waiting.append(bytes(partial[5 : 5 + size]))
            del partial[: 5 + size]

    def _reopen(self) -> None:
        if self.connection is None:
            return
        if self._resting or self.connection.resting:
            self.connection.expect(self, resting=self._resting)
        if self._owed >= WINDOW // 2:
            self.connection.write(_frame(_WINDOW, 0, self.id, _WORD.pack(self._owed)))
            self._owed = 0

    def _fail(self, error: ProxyError) -> None:
        if self.connection:
            self.connection.release(self, reset=True)
        if not self._ended:
            self.end(error)

    def end(self, error: ProxyError | None) -> None:
        if error is None and self._partial:
            error = WorkerFailed("The worker's stream ended inside a message.")
        self.connection = self.request = None
        super().end(error)


class _Connection(asyncio.Protocol):
    def __init__(self, channel: Channel) -> None:
        self.retired = False
        """It takes no more calls, and closes after the last."""
        self._channel = channel
        self._transport: asyncio.Transport | None = None
        self._loop = asyncio.get_running_loop()
        self._unwritten: list[bytes] = []
        self._greeted = asyncio.Event()
        self._queued: dict[LeanStream, None] = {}
        self._calls: dict[int, LeanStream] = {}
        self._sending: dict[int, LeanStream] = {}
        self.resting: set[int] = set()
        """The calls that last chose to rest, and not to wait."""
        self._steady = False
        """Since the last new call, one has rested twice in a row. So not all replies are short."""
        self._nap: asyncio.TimerHandle | None = None
        self._next_id = 1
        self._max_streams = _LARGEST
        self._window = self._initial_window = WINDOW
        self._owed = 0
        self._rest = self._block = b""
        self._block_ends_stream = False
        self._decoder = BlockDecoder()
        self._dialling = asyncio.create_task(self._dial(channel.endpoint))
        channel.connections.add(self)

    @property
    def dialling(self) -> bool:
        return not self._greeted.is_set()

    async def _dial(self, endpoint: Endpoint) -> None:
        loop = self._loop
        try:
            async with asyncio.timeout(endpoint.connect_timeout):
                if endpoint.socket:
                    await loop.create_unix_connection(lambda: self, endpoint.socket)
                else:
                    await loop.create_connection(
                        lambda: self,
                        endpoint.address or endpoint.host,
                        endpoint.port,
                        ssl=self._channel.tls,
                        server_hostname=endpoint.host if endpoint.tls else None,
                    )
                await self._greeted.wait()
        except OSError as error:
            self.abort(Unavailable(f"The worker cannot be reached: {cause(error)}"))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.write(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + _frame(_SETTINGS, 0, 0, struct.pack(">HI", _ENABLE_PUSH, 0))
            + _frame(_WINDOW, 0, 0, _WORD.pack(_LARGEST - WINDOW))
        )

    def connection_lost(self, error: Exception | None) -> None:
        self.abort(Unavailable(CLOSED))

    def abort(self, error: ProxyError) -> None:
        self.retired = True
        self._dialling.cancel()
        self._channel.connections.discard(self)
        for call in *self._calls.values(), *self._queued:
            call.end(type(error)(error.message))
        self._calls, self._queued, self._sending = {}, {}, {}
        if self._transport:
            self._transport.abort()
            self._transport = None

    def write(self, data: bytes) -> None:
        """All that one pass of the event loop writes goes out together."""
        if not self._unwritten:
            self._loop.call_soon(self._flush)
        self._unwritten.append(data)

    def _flush(self) -> None:
        frames, self._unwritten = self._unwritten, []
        if frames and self._transport and not self._transport.is_closing():
            self._transport.write(b"".join(frames))

    def enqueue(self, call: LeanStream) -> None:
        call.connection, call.id = self, 0
        self._queued[call] = None
        self._steady = False
        self._listen()
        self._advance()
        if len(self._calls) == 1:  # Its worker can begin while the rest of the round is set up.
            self._flush()

    def expect(self, call: LeanStream, *, resting: bool) -> None:
        if not resting:
            self.resting.discard(call.id)
            self._listen()
        elif call.id in self.resting:
            self._steady = True
        elif call.id in self._calls:
            self.resting.add(call.id)

    def _listen(self) -> None:
        if self._nap is not None:
            self._nap.cancel()
            self._nap = None
            if self._transport and not self._transport.is_closing():
                self._transport.resume_reading()

    def release(self, call: LeanStream, *, reset: bool) -> None:
        self._queued.pop(call, None)
        self.resting.discard(call.id)
        unfinished = self._sending.pop(call.id, None)
        if self._calls.pop(call.id, None) and (reset or unfinished):
            self.write(_frame(_RESET, 0, call.id, _WORD.pack(_CANCEL)))
        if self._queued or self.retired:
            self._advance()

    def _advance(self) -> None:
        """Send what the server's limits now allow."""
        out = []
        while self._queued and self._greeted.is_set():
            call = next(iter(self._queued))
            if not self.retired and len(self._calls) >= self._max_streams:
                break
            del self._queued[call]
            if self.retired:
                self._channel.send(call)
            else:
                out += self._open(call)
        for call in list(self._sending.values()):
            while call.unsent and (room := min(call.window, self._window, _FRAME_SIZE)) > 0:
                piece, call.unsent = call.unsent[:room], call.unsent[room:]
                out.append(_frame(_DATA, 0 if call.unsent else _END_STREAM, call.id, piece))
                call.window -= len(piece)
                self._window -= len(piece)
            if not call.unsent:
                call.unsent = _NOTHING
                del self._sending[call.id]
        if out:
            self.write(b"".join(out))
        if self.retired and not self._calls:
            self.abort(Unavailable(CLOSED))

    def _open(self, call: LeanStream) -> list[bytes]:
        assert call.request
        block, body = call.request
        call.id, call.unsent, call.window = self._next_id, memoryview(body), self._initial_window
        self._calls[call.id] = self._sending[call.id] = call
        self._next_id += 2
        self.retired = self._next_id > _LARGEST
        frames, kind = [], _HEADERS
        while len(block) > _FRAME_SIZE:
            frames.append(_frame(kind, 0, call.id, block[:_FRAME_SIZE]))
            block, kind = block[_FRAME_SIZE:], _CONTINUATION
        return [*frames, _frame(kind, _END_HEADERS, call.id, block)]

    def data_received(self, data: bytes) -> None:
        if self._rest:
            data = self._rest + data
        at, size = 0, len(data)
        try:
            while size - (at := self._take_messages(data, at)) >= 9:
                word, flags, stream = _HEAD.unpack_from(data, at)
                length = word >> 8
                if length > _FRAME_SIZE:
                    raise ValueError
                if (end := at + 9 + length) > size:
                    break
                payload, at = data[at + 9 : end], end
                if word & 0xFF != _DATA:
                    self._on_control(word & 0xFF, flags, stream & _LARGEST, payload)
                    continue
                self._owed += length
                if call := self._calls.get(stream & _LARGEST):
                    call.receive(_unpadded(payload) if flags & _PADDED else payload, length)
                    if flags & _END_STREAM and call.id in self._calls:
                        self._finish(call)
        except (ValueError, IndexError, struct.error, hpack.HPACKError):
            self.abort(Unavailable("The worker does not speak valid HTTP/2."))
            return
        self._rest = data[at:]
        all_rest = self._steady and _CROWD <= len(self.resting) == len(self._calls)
        if all_rest and size < _FRAME_SIZE and self._transport and not (self._nap or self._queued):
            self._transport.pause_reading()
            self._nap = self._loop.call_later(_NAP, self._listen)
        if self._owed > _LARGEST // 2:
            self.write(_frame(_WINDOW, 0, 0, _WORD.pack(self._owed)))
            self._owed = 0

    def _take_messages(self, data: bytes, at: int) -> int:
        """Nearly every frame is one small message. Hand those on, and give where they end."""
        heads, unpack, calls = _HEAD_AND_PREFIX.size, _HEAD_AND_PREFIX.unpack_from, self._calls
        length = len(data)
        while (start := at + heads) <= length:
            head, stream, zeros, size = unpack(data, at)
            if head != _HEADS[size] or zeros or (end := start + size) > length:
                break
            if stream not in calls or not calls[stream].take(data[start:end]):
                break
            self._owed += size + 5
            at = end
        return at

    def _on_control(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        call = self._calls.get(stream)
        if kind in (_HEADERS, _CONTINUATION):
            self._on_headers(kind, flags, call, payload)
        elif kind == _RESET and call:
            code = _WORD.unpack(payload)[0]
            self._sending.pop(stream, None)
            self.release(call, reset=False)
            if code == _REFUSED:
                self._channel.resend(call)
            else:
                call.end(Unavailable(f"The worker reset the stream (HTTP/2 error {code})."))
        elif kind == _SETTINGS and not flags & _ACK:
            self._on_settings(dict(struct.iter_unpack(">HI", payload)))
        elif kind == _PING and not flags & _ACK:
            self.write(_frame(_PING, _ACK, 0, payload))
        elif kind == _GOAWAY:
            self.retired = True
            last = _WORD.unpack_from(payload)[0] & _LARGEST
            for unprocessed in [each for each in self._calls.values() if each.id > last]:
                self.release(unprocessed, reset=False)
                self._channel.resend(unprocessed)
            self._advance()
        elif kind == _WINDOW:
            increment = _WORD.unpack(payload)[0] & _LARGEST
            if stream == 0:
                self._window += increment
            elif call:
                call.window += increment
            self._advance()
        elif kind == _PUSH:
            raise ValueError

    def _on_settings(self, settings: dict[int, int]) -> None:
        self._max_streams = settings.get(_MAX_STREAMS, self._max_streams)
        change = settings.get(_INITIAL_WINDOW, self._initial_window) - self._initial_window
        self._initial_window += change
        for call in self._sending.values():
            call.window += change
        self.write(_frame(_SETTINGS, _ACK, 0))
        self._greeted.set()
        self._advance()

    def _on_headers(self, kind: int, flags: int, call: LeanStream | None, payload: bytes) -> None:
        if kind == _HEADERS:
            self._block_ends_stream = bool(flags & _END_STREAM)
            payload = _unpadded(payload) if flags & _PADDED else payload
            payload = payload[5:] if flags & _PRIORITY else payload
        self._block += payload
        if len(self._block) > MAX_BLOCK:
            raise ValueError
        if not flags & _END_HEADERS:
            return
        # Even a forgotten call's block is decoded, since it may change the shared table.
        headers = self._decoder.decode(self._block)
        self._block = b""
        if call:
            call.request = None
            call.headers |= headers
            if self._block_ends_stream or call.headers.get(":status") != "200":
                self._finish(call)

    def _finish(self, call: LeanStream) -> None:
        self.release(call, reset=not self._block_ends_stream)
        call.end(self._channel.verdict(call.headers))


def _unpadded(payload: bytes) -> bytes:
    if payload[0] >= len(payload):
        raise ValueError
    return payload[1 : len(payload) - payload[0]]
