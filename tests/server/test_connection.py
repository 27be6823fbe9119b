"""Clients that hang up, stall or wait, on both HTTP servers."""

import asyncio
import gc
import json
import re
import socket
import struct
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import openai
import pytest

from proxy import Request
from proxy.testing import Reply
from tests.harness import ASK, chat_bytes, eventually, stack

pytestmark = pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])

HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"

NO_RESUMES = {"model_settings": {"pool": {"resumes": 0}}}


@asynccontextmanager
async def connected(proxy, **options):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", urlsplit(proxy.url).port))
    reader, writer = await asyncio.open_connection(sock=sock, **options)
    try:
        yield reader, writer
    finally:
        writer.close()


@asynccontextmanager
async def raw_post(proxy, fields, withheld=0):
    async with connected(proxy) as (reader, writer):
        writer.write(chat_bytes(fields, withheld=withheld))
        yield reader


@pytest.mark.parametrize(
    "fields",
    [{}, {"stream": True}, {"stream": True, "n": 3}, {"padding": "x" * 2_000_000}],
    ids=["whole", "streamed", "choices", "large"],
)
@pytest.mark.parametrize("tokens", [0, 3])
async def test_a_hang_up_frees_the_worker(model, http, fields, tokens):
    replies = [Reply("High water", hold_at=tokens) for _ in range(fields.get("n", 1))]
    async with stack(model, *replies, server={"http": http}) as proxy:
        async with raw_post(proxy, fields):
            for reply in replies:
                await reply.held.wait()
        for request in proxy.worker.requests:
            await request.ended.wait()
            assert request.cancelled


async def test_a_long_silence_commits_to_the_stream(model, http):
    reply = Reply("Noon.", hold_at=0)
    async with stack(model, reply, server={"http": http, "keep_alive_interval": 0.05}) as proxy:
        body = {"model": "m", "messages": ASK, "stream": True, "odd": 1}
        async with proxy.http.post("/v1/chat/completions", json=body) as response:
            for _ in range(2):
                assert await response.content.readuntil(b"\n\n") == b": keep-alive\n\n"
            reply.release()
            rest = (await response.content.read()).decode()
    assert ": x-proxy-warning: " in rest
    assert rest.endswith("data: [DONE]\n\n")


async def test_a_worker_that_breaks_is_an_error_never_a_finish(model, http):
    broken = [Reply("High water", break_at=4) for _ in range(2)]
    async with stack(
        model, *broken, Reply(refuse=400), server={"http": http}, **NO_RESUMES
    ) as proxy:
        finishes = []
        with pytest.raises(openai.APIError) as failure:
            async for chunk in await proxy.chat(stream=True):
                finishes.append(chunk.choices[0].finish_reason)
        assert failure.value.type == "server_error"
        assert finishes and not any(finishes)
        with pytest.raises(openai.InternalServerError):
            await proxy.chat()
        with pytest.raises(openai.BadRequestError):
            await proxy.chat(stream=True)


@asynccontextmanager
async def freed_without_the_garbage_collector():
    """The block's requests must be freed. It is given a function that counts those still kept."""

    def alive():
        return [each for each in gc.get_objects() if type(each) is Request]

    def kept():
        return len(alive()) - len(earlier)

    async def freed():
        return not kept()

    gc.disable()
    try:
        earlier = alive()
        yield kept
        await eventually(freed, 20)
    finally:
        gc.enable()


async def test_a_failed_request_is_freed_without_the_garbage_collector(model, http):
    held = Reply("High water", hold_at=3)
    replies = Reply(refuse=400), Reply("High water", break_at=4), held
    async with (
        stack(model, *replies, server={"http": http}, **NO_RESUMES) as proxy,
        freed_without_the_garbage_collector() as kept,
    ):
        for _ in range(2):
            with pytest.raises(openai.APIStatusError):
                await proxy.chat()
        async with raw_post(proxy, {"stream": True}):
            await held.held.wait()
            assert kept()


@pytest.mark.parametrize("streamed", [True, False])
async def test_a_request_is_freed_whenever_its_client_resets(model, http, streamed):
    """At some of these moments it is a write that finds the client gone, and at others a read."""
    text, place = "High water " * 10 + "today.", "High" if streamed else "today"
    replies = [Reply(text, hold_at=place) for _ in range(24)]
    async with (
        stack(model, *replies, server={"http": http}) as proxy,
        freed_without_the_garbage_collector(),
    ):
        for turns, reply in enumerate(replies):
            with socket.create_connection(("127.0.0.1", urlsplit(proxy.url).port)) as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.sendall(chat_bytes({"stream": streamed}))
                await reply.held.wait()
                reply.release()
                for _ in range(turns):
                    await asyncio.sleep(0)


async def test_a_reader_that_stalls_is_dropped(model, http):
    # Twenty alternatives make each token a kilobyte, so the sockets' buffers fill.
    reply = Reply("x" * 30_000, per_chunk=100, hold_at=29_900)
    async with (
        stack(model, reply, server={"http": http}, limits={"send_timeout": 0.3}) as proxy,
        raw_post(proxy, {"stream": True, "logprobs": True, "top_logprobs": 20}),
    ):
        await proxy.worker.received(1)
        await proxy.worker.requests[0].ended.wait()
        assert proxy.worker.requests[0].cancelled


async def test_a_slow_sender_times_out(model, http):
    async with (
        stack(model, server={"http": http}, limits={"receive_timeout": 0.1}) as proxy,
        raw_post(proxy, {}, withheld=1) as reader,
    ):
        assert (await reader.readline()).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    "sent", [b"", b"POST /v1/chat/completions HTTP/1.1\r\nhost: loc", HEALTH + b"GET /hea"]
)
async def test_headers_that_never_end_are_cut_off(model, http, sent):
    async with (
        stack(model, server={"http": http}, limits={"idle_timeout": 1}) as proxy,
        connected(proxy) as (reader, writer),
    ):
        writer.write(sent)
        with suppress(ConnectionError):
            while not reader.at_eof():
                with suppress(TimeoutError):
                    await asyncio.wait_for(reader.read(), 0.2)
                writer.write(sent and b"l")
        assert proxy.worker.requests == []


async def test_headers_have_a_size_limit(model, http):
    async with stack(model, server={"http": http}) as proxy, connected(proxy) as (reader, writer):
        writer.write(b"GET /health HTTP/1.1\r\nhost: localhost\r\nlong: ".ljust(2**16 + 1, b"x"))
        assert (await reader.readline()).startswith(b"HTTP/1.1 4")


async def test_a_body_that_no_route_reads_does_not_hold_the_connection(model, http):
    async with stack(model, server={"http": http}) as proxy, connected(proxy) as (reader, writer):
        head = HEALTH[:-2] + b"connection: close\r\ntransfer-encoding: chunked\r\n\r\n"
        writer.write(head + b"1\r\nx\r\n" * 50 + b"0\r\n\r\n")
        assert (await reader.read()).startswith(b"HTTP/1.1 200")


async def test_a_large_body_that_no_route_reads_does_not_block_the_next_request(model, http):
    closes = (ConnectionError, asyncio.IncompleteReadError) if http == "hypercorn" else ()
    async with stack(model, server={"http": http}) as proxy, connected(proxy) as (reader, writer):
        writer.write(HEALTH[:-2] + b"content-length: 1000000\r\n\r\n" + b"x" * 1_000_000 + HEALTH)
        with suppress(*closes):
            for _ in range(2):
                reply = await asyncio.wait_for(reader.readuntil(b'"ok"}'), 30)
                assert reply.startswith(b"HTTP/1.1 200")


async def test_a_reply_may_outlast_the_idle_timeout(model, http):
    reply = Reply("Noon.", pace=0.3)
    async with stack(model, reply, server={"http": http}, limits={"idle_timeout": 1}) as proxy:
        assert (await proxy.chat()).choices[0].message.content == "Noon."


async def test_text_that_waits_for_the_flush_interval_still_arrives(model, http):
    reply = Reply("High water", hold_at=4)
    async with stack(model, reply, server={"http": http, "flush_interval": 0.05}) as proxy:
        text = ""
        async for chunk in await proxy.chat(stream=True):
            text += chunk.choices[0].delta.content or ""
            if text == "High":
                reply.release()
    assert text == "High water"


async def test_tokens_gather_during_the_flush_interval_and_the_first_does_not_wait(model, http):
    reply = Reply("High water " * 30, hold_at=1)
    lean, server = {"connection": {"reader": "lean"}}, {"http": http, "flush_interval": 0.5}
    async with stack(model, reply, model_settings=lean, server=server) as proxy:
        texts = []
        async for chunk in await proxy.chat(stream=True):
            if text := chunk.choices[0].delta.content:
                texts.append(text)
                reply.release()
    assert (texts[0], "".join(texts)) == ("H", "High water " * 30)
    assert len(texts) < 100


@pytest.mark.parametrize("ask", ["chat", "streamed"])
async def test_a_flush_interval_changes_no_reply(model, http, ask):
    reply = Reply(f"<think>Hm.</think>{'High water. ' * 400}")
    lean, server = {"connection": {"reader": "lean"}}, {"http": http, "flush_interval": 0.05}
    async with stack(model, reply, model_settings=lean, server=server) as proxy:
        message = (await getattr(proxy, ask)()).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "High water. " * 400)


@pytest.mark.parametrize("cut", [0, 30, -5])
@pytest.mark.parametrize("chunked", [False, True])
async def test_an_offer_to_upgrade_is_declined_and_the_body_is_read(model, http, cut, chunked):
    """Java's client makes this offer on every new connection."""
    body = json.dumps({"model": "m", "messages": ASK}).encode()
    framed = b"content-length: %d\r\n\r\n%b" % (len(body), body)
    if chunked:
        framed = b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    request = (
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
        b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA\r\n"
        b"content-type: application/json\r\n" + framed
    )
    async with (
        stack(model, "Noon.", "Dusk.", server={"http": http}) as proxy,
        connected(proxy) as (reader, writer),
    ):
        for answer in b"Noon.", b"Dusk.":
            writer.write(request[:cut])
            await asyncio.sleep(0.02)
            writer.write(request[cut:])
            head = await reader.readuntil(b"\r\n\r\n")
            assert head.startswith(b"HTTP/1.1 200")
            length = int(re.search(rb"content-length: (\d+)", head)[1])
            assert answer in await reader.readexactly(length)


async def test_a_client_that_expects_100_gets_it_before_its_reply(model, http):
    async with stack(model, "Noon.", server={"http": http}) as proxy:
        body = {"model": "m", "messages": ASK}
        async with proxy.http.post("/v1/chat/completions", json=body, expect100=True) as reply:
            assert (await reply.json())["choices"][0]["message"]["content"] == "Noon."
