"""The bytes of a stream, whose middle is written past the HTTP server where that is possible."""

import asyncio
import json
from contextlib import asynccontextmanager

import h11
import pytest

from proxy.testing import Reply
from tests.harness import certified, chat_bytes, stack
from tests.server.test_connection import connected

TEXT = "High water is at noon, and low water comes six hours later."
SERVERS = pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])
TLS = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
BULKY = {"logprobs": True, "top_logprobs": 20}
"""It makes each token a kilobyte, so that the sockets' buffers fill."""


@pytest.fixture
def served(model, tmp_path):
    @asynccontextmanager
    async def serve(*replies, http, tls=False, **tables):
        server, secure = {"http": http, "flush_interval": 0, "keep_alive_interval": 0.1}, {}
        if tls:
            files, trust = certified(tmp_path)
            server, secure = server | files, {"ssl": trust, "server_hostname": "127.0.0.1"}
        async with (
            stack(model, *replies, server=server, **tables) as proxy,
            connected(proxy, **secure) as (reader, writer),
        ):
            try:
                yield proxy, reader, writer
            finally:
                writer.transport.abort()

    return serve


def post(version=b"1.1", **fields):
    return chat_bytes({"stream": True, **fields}, version)


async def bodies(reader, count=1):
    """As a strict parser reads them."""
    client, found = h11.Connection(h11.CLIENT), []
    while True:
        client.send(h11.Request(method="POST", target="/", headers=[("host", "localhost")]))
        client.send(h11.EndOfMessage())
        parts = []
        while type(event := client.next_event()) is not h11.EndOfMessage:
            if event is h11.NEED_DATA:
                client.receive_data(await reader.read(2**16))
            elif type(event) is h11.Data:
                parts.append(event.data)
        found.append(b"".join(parts))
        if len(found) == count:
            return found
        client.start_next_cycle()


def content(body):
    *events, done, _ = body.split(b"\n\n")
    assert done == b"data: [DONE]"
    chunks = [json.loads(event[6:]) for event in events if not event.startswith(b":")]
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)


@SERVERS
@TLS
async def test_streams_that_share_a_connection_come_whole_and_in_order(served, http, tls):
    replies = Reply(TEXT, pace=0.001), Reply(TEXT.upper(), pace=0.001)
    async with served(*replies, http=http, tls=tls) as (_, reader, writer):
        writer.write(post() + post())
        assert [*map(content, await bodies(reader, 2))] == [TEXT, TEXT.upper()]


@SERVERS
async def test_a_client_of_http_1_0_gets_no_chunks(served, http):
    async with served(Reply(TEXT, pace=0.001), http=http) as (_, reader, writer):
        writer.write(post(b"1.0"))
        assert content((await reader.read()).partition(b"\r\n\r\n")[2]) == TEXT


@SERVERS
@TLS
async def test_a_reader_that_falls_behind_loses_nothing(served, http, tls):
    text = "".join(f"{number} " for number in range(1500))
    reply = Reply(text, per_chunk=20, hold_at="1490 ")
    async with served(reply, http=http, tls=tls) as (_, reader, writer):
        writer.write(post(**BULKY))
        await asyncio.wait([asyncio.create_task(reply.held.wait())], timeout=1)
        reply.release()
        assert content((await bodies(reader))[0]) == text


@SERVERS
async def test_a_reader_that_stalls_behind_tls_is_dropped(served, http):
    reply = Reply("x" * 30_000, per_chunk=100, hold_at=29_900)
    async with served(reply, http=http, tls=True, limits={"send_timeout": 0.3}) as (proxy, _, out):
        out.write(post(**BULKY))
        await proxy.worker.received(1)
        await proxy.worker.requests[0].ended.wait()
        assert proxy.worker.requests[0].cancelled


@SERVERS
async def test_a_hang_up_with_another_request_queued_is_no_fault(served, http, caplog):
    """hypercorn reads no further while one is queued, and finds out by a keep-alive."""
    reply = Reply(TEXT, hold_at=0)
    async with served(reply, Reply(TEXT), http=http) as (proxy, _, writer):
        writer.write(post() + post())
        await reply.held.wait()
        writer.transport.abort()
        await proxy.worker.requests[0].ended.wait()
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []
