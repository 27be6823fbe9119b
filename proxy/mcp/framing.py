"""Where one message ends and the next begins: in lines, in an event stream, or in a body.

Each reader passes the messages through an `Intake`, and yields what the SDK may read in their
place. None buffers anything else, and all let other tasks run between chunks.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

import httpx2

from proxy.mcp.intake import Intake, Message

_CHUNK_BYTES = 2**16
_MAX_FIELD_BYTES = 2**13
_ENDLESS = "the reply is too large"


async def lines(source: AsyncIterable[bytes], intake: Intake) -> AsyncGenerator[bytes]:
    """Ends early at a line that has no end."""
    message = Message()
    try:
        async for chunk in _paced(source):
            *ends, rest = chunk.split(b"\n") if b"\n" in chunk else [chunk]
            for end in filter(lambda end: end or message.size, ends):
                message.feed(end)
                short, message = intake.admit(message), Message()
                yield short
            message.feed(rest)
            if message.endless:
                yield intake.admit(message)
                return
    finally:
        message.release()


async def body(source: AsyncIterable[bytes], intake: Intake) -> AsyncGenerator[bytes]:
    message = Message()
    try:
        async for chunk in _paced(source):
            message.feed(chunk)
            if message.fault:  # The SDK knows which request a body answers.
                break
        short, message = intake.admit(message) if message.size else b"", Message()
        yield short
    finally:
        message.release()


async def events(source: AsyncIterable[bytes], intake: Intake) -> AsyncGenerator[bytes]:
    """Fields other than `data` pass as they are."""
    message, field, in_data = Message(), b"", False
    try:
        async for piece, ends_line in _line_pieces(source):
            if in_data:
                message.feed(piece)
            elif (field := field + piece).startswith(b"data:"):
                message.feed((b"\n" if message.size else b"") + field[5:])
                in_data = True
            field = field[:_MAX_FIELD_BYTES]
            if message.endless or (ends_line and not field):
                short = intake.admit(message).strip() if message.size else b""
                endless, message = message.endless, Message()
                yield b"".join(b"data: %b\n" % line for line in short.splitlines()) + b"\n"
                if endless:
                    raise httpx2.DecodingError(_ENDLESS)
            elif ends_line:
                if not in_data:
                    yield field + b"\n"
                field, in_data = b"", False
    finally:
        message.release()


async def _line_pieces(source: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
    """Each with whether its line ends there, in CR, LF or both."""
    after_return = False
    async for chunk in _paced(source):
        pieces = chunk.removeprefix(b"\n" if after_return else b"").splitlines(keepends=True)
        after_return = chunk.endswith(b"\r")
        for count, piece in enumerate(pieces, 1):
            yield piece.rstrip(b"\r\n"), piece.endswith((b"\r", b"\n"))
            if count % 1000 == 0:
                await asyncio.sleep(0)


async def _paced(source: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Decompression makes many large chunks out of one read."""
    async for chunk in source:
        for start in range(0, len(chunk), _CHUNK_BYTES):
            yield chunk[start : start + _CHUNK_BYTES]
            await asyncio.sleep(0)
