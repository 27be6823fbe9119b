import asyncio

from proxy.config.server import Limits, ServerSettings
from proxy.server.connection import ClientConnection


async def test_a_write_that_waits_for_the_reader_is_not_lost_at_the_end():
    """uvicorn takes a write only once the socket has room."""
    sent, waiting, room = [], asyncio.Event(), asyncio.Event()

    async def send(message):
        if message.get("body") == b"second ":
            waiting.set()
            await room.wait()
        sent.append(message.get("body", b""))

    server = ServerSettings(flush_interval=0.5)
    connection = ClientConnection(asyncio.Queue().get, send, "id", server, Limits())

    connection.add(b"first ")
    await connection.flush()
    connection.add(b"second ")
    assert not connection.due()
    await waiting.wait()
    room.set()
    await connection.end(b"last")
    assert b"".join(sent) == b"first second last"
