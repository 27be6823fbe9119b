import asyncio

from proxy.api.connection import Connection
from proxy.config.server import Limits, ServerSettings


async def test_a_write_that_waits_for_the_reader_is_not_lost_at_the_end():
    """uvicorn takes a write only once the socket has room."""
    sent, waiting, room = [], asyncio.Event(), asyncio.Event()

    async def send(message):
        if message.get("body") == b"second ":
            waiting.set()
            await room.wait()
        sent.append(message.get("body", b""))

    server = ServerSettings(flush_interval=0.2)
    connection = Connection(asyncio.Queue().get, send, "id", server, Limits())
    async with connection.watched():
        await connection.write(b"first ", urgent=True)
        await connection.write(b"second ", urgent=False)
        await waiting.wait()
    room.set()
    await connection.end(b"last")
    assert b"".join(sent) == b"first second last"
