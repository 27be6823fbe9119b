"""A WebSocket's frames, on a connection that is taken over from the HTTP server.

The servers' own WebSockets gather, inflate and queue whole messages before the application sees a
byte, so nothing could count that memory or time a message's arrival. Here a message comes in parts,
as a body does, and little is read ahead. No compression is agreed.
"""

import asyncio
import codecs
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from wsproto.connection import SERVER, Connection, ConnectionState
from wsproto.events import CloseConnection, Message, Ping, TextMessage

_READ_BYTES, _READ_FRAMES = 2**17, 256
"""For one turn of the loop."""
_PARTS_AHEAD = 64
_WRITE_BYTES = 2**20
_LINGER = 2


class Frames(asyncio.StreamReaderProtocol):
    def __init__(self, transport: asyncio.Transport, greeting: bytes) -> None:
        super().__init__(reader := asyncio.StreamReader())
        loop = asyncio.get_running_loop()
        self._server = transport.get_protocol()
        transport.set_protocol(self)
        self.connection_made(transport)
        self._reader, self._writer = reader, asyncio.StreamWriter(transport, self, reader, loop)
        self._codec = Connection(SERVER)
        self._parts = deque[tuple[bytes, bool]]()
        self._stirred, self._room, self._lost = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._write(greeting)
        self.listener = loop.create_task(self._listen())
        """Done once the client has closed, hung up or broken the protocol."""
        self.listener.add_done_callback(lambda _: self.stir())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(None)
        self._server.connection_lost(None)  # It still counts the connection as its own.
        self.listener.cancel()
        self._lost.set()

    @property
    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        return bool(self._parts) or self.listener.done()

    def stir(self) -> None:
        self._stirred.set()

    async def stirred(self) -> None:
        """Wait for a frame of any kind, the connection's end, or a call of `stir`."""
        self._stirred.clear()
        await self._stirred.wait()

    async def receive(self) -> tuple[bytes, bool] | None:
        """A part of a message, and whether more of it follows. None, if the client has gone."""
        while not self.ready:
            await self.stirred()
        self._room.set()
        return None if self.listener.done() else self._parts.popleft()

    async def send(self, messages: Iterable[bytes]) -> None:
        """Small ones share a write. It waits while the client is behind."""
        frames = []
        for message in messages:
            if len(message) <= _WRITE_BYTES:
                frames.append(self._frame(message.decode()))
                continue
            self._write(b"".join(frames))
            frames.clear()
            await self._send_in_parts(message)
        self._write(b"".join(frames))
        await self._drain()

    async def _send_in_parts(self, message: bytes) -> None:
        text = codecs.getincrementaldecoder("utf-8")()
        try:
            for at in range(0, len(message), _WRITE_BYTES):
                await asyncio.sleep(0)
                await self._drain()
                part, last = message[at : at + _WRITE_BYTES], at + _WRITE_BYTES >= len(message)
                self._write(self._frame(text.decode(part), last))
        except asyncio.CancelledError:
            self._writer.transport.abort()  # Nothing can follow half a message.
            raise

    def _frame(self, text: str, last: bool = True) -> bytes:
        if self._codec.state is not ConnectionState.OPEN:
            return b""
        return self._codec.send(TextMessage(text, message_finished=last))

    async def close(self, code: int, reason: str, patience: float) -> None:
        """The client has `patience` seconds to take the last bytes."""
        self._say_goodbye(CloseConnection(code, reason))
        self._room.set()
        try:
            # Closing on unread bytes would reset the connection before the client reads why.
            await asyncio.wait([self.listener], timeout=_LINGER)
            self._writer.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._lost.wait()
        finally:
            self._writer.transport.abort()
        await self._lost.wait()

    async def _listen(self) -> None:
        while data := await self._reader.read(_READ_BYTES):
            self._codec.receive_data(data)
            for count, event in enumerate(self._codec.events(), 1):
                if count % _READ_FRAMES == 0:
                    await self._give_way()
                if isinstance(event, CloseConnection):  # Or a broken frame.
                    self._say_goodbye(event)
                    return
                if self._codec.state is not ConnectionState.OPEN:
                    continue
                if isinstance(event, Ping):
                    self._write(self._codec.send(event.response()))
                    await self._drain()
                elif isinstance(event, Message) and (event.data or event.message_finished):
                    part = event.data.encode() if isinstance(event.data, str) else bytes(event.data)
                    self._parts.append((part, not event.message_finished))
            await self._give_way()

    async def _give_way(self) -> None:
        self.stir()
        await asyncio.sleep(0)
        while self._far_ahead() and self._codec.state is ConnectionState.OPEN:
            self._room.clear()
            await self._room.wait()

    def _far_ahead(self) -> bool:
        parts = self._parts
        return len(parts) > _PARTS_AHEAD or sum(len(part) for part, _ in parts) > 2 * _READ_BYTES

    def _say_goodbye(self, event: CloseConnection) -> None:
        if self._codec.state in (ConnectionState.OPEN, ConnectionState.REMOTE_CLOSING):
            self._write(self._codec.send(event))

    def _write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def _drain(self) -> None:
        with suppress(ConnectionError):
            await self._writer.drain()
