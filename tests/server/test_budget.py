"""The memory that the bodies in flight share."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import openai
import pytest
from prometheus_client import REGISTRY

from proxy.config.server import Limits
from proxy.server.budget import weigh
from proxy.testing import Reply
from tests.harness import ASK, eventually, stack

KB = 1024
both = pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])


def chat(size=0, **fields):
    body = {"model": "m", "messages": ASK, "user": "x" * size} | fields
    return json.dumps(body, ensure_ascii=False).encode()


async def post(proxy, data, path="/v1/chat/completions"):
    async with proxy.http.post(path, data=data, headers={"content-type": "application/json"}) as r:
        return r.status, r.headers.get("retry-after"), await r.text()


@asynccontextmanager
async def uploading(proxy, data, withheld):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(proxy.url).port)
    writer.write(
        b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
        % (len(data), data[:-withheld])
    )
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def waiting(count):
    async def reached():
        return REGISTRY.get_sample_value("proxy_waiting_bodies") == count

    await eventually(reached, 20)


@both
async def test_large_bodies_take_turns_and_small_ones_pass_them(model, http):
    held = [Reply("Noon.", hold_at=1) for _ in range(2)]
    tables = {"server": {"http": http}, "limits": {"in_flight_mb": 2}}
    async with stack(model, *held, *["Dusk."] * 6, **tables) as proxy:
        large = [asyncio.create_task(post(proxy, chat(300 * KB))) for _ in range(2)]
        for reply in held:
            await reply.held.wait()
        large += [asyncio.create_task(post(proxy, chat(300 * KB))) for _ in range(4)]
        await waiting(4)
        assert (await post(proxy, chat(20 * KB)))[0] == (await post(proxy, chat()))[0] == 200
        assert len(proxy.worker.requests) == 4
        for reply in held:
            reply.release()
        assert [status for status, *_ in await asyncio.gather(*large)] == [200] * 6


@both
async def test_slow_senders_hold_only_what_they_sent_and_leave_room(model, http):
    tables = {"server": {"http": http}, "limits": {"in_flight_mb": 2}}
    data = chat(300 * KB)
    async with stack(model, respond=lambda _: "Noon.", **tables) as proxy:
        async with AsyncExitStack() as senders:
            for _ in range(8):
                await senders.enter_async_context(uploading(proxy, data, len(data) - 100))
            assert (await post(proxy, data))[0] == 200
            for _ in range(8):
                await senders.enter_async_context(uploading(proxy, data, 1))
            await waiting(6)
            assert (await post(proxy, chat(20 * KB)))[0] == 200
        assert (await post(proxy, data))[0] == 200
        await waiting(0)


@pytest.mark.parametrize(
    ("data", "path", "fits"),
    [
        (chat(100 * KB), "/v1/chat/completions", True),
        (chat(100 * KB, stop="\N{WATER WAVE}"), "/v1/chat/completions", False),
        (chat(100 * KB, stop="wave").replace(b"wave", rb"\ud83c\udf0a"), "/v1/messages", False),
        (chat(padding=[{}] * 5000), "/v1/chat/completions", False),
        (chat(300 * KB), "/v1/embeddings", False),
    ],
    ids=["text", "emoji", "escaped emoji", "values", "passed through"],
)
async def test_a_body_counts_as_what_it_takes_when_parsed(model, data, path, fits):
    held = Reply("Noon.", hold_at=1)
    tables = {
        "limits": {"in_flight_mb": 1, "receive_timeout": 0.5},
        "routes": {"/v1/embeddings": True},
    }
    async with stack(model, held, "Dusk.", **tables) as proxy:
        larger_than_the_budget = asyncio.create_task(post(proxy, chat(400 * KB)))
        await held.held.wait()
        status, retry_after, text = await post(proxy, data, path)
        assert (status, retry_after) == ((200, None) if fits else (429, "1"))
        assert fits or "limits.in_flight_mb" in text
        held.release()
        assert (await larger_than_the_budget)[0] == 200


async def test_a_stored_history_counts_as_a_body(model):
    held = Reply("Noon.", hold_at=1)
    limits = {"in_flight_mb": 1}
    async with stack(model, "One.", held, "Two.", limits=limits) as proxy:
        said = [{"role": "user", "content": "Hi", "padding": [{}] * 6000}]
        first = await proxy.client.responses.create(model="m", input=said)
        larger_than_the_budget = asyncio.create_task(post(proxy, chat(400 * KB)))
        await held.held.wait()
        again = {"model": "m", "input": "More", "previous_response_id": first.id}
        with pytest.raises(openai.RateLimitError, match="in_flight_mb"):
            await proxy.client.responses.create(**again)
        held.release()
        await larger_than_the_budget
        assert (await proxy.client.responses.create(**again)).output_text == "Two."


@pytest.mark.parametrize("before", [0, 1, 2, 3])
def test_an_escape_counts_wherever_a_large_body_is_cut_for_weighing(before):
    data = b"x" * (2**20 - before) + rb"\ud83c" + b"," * 5 + b"x" * 2**20
    assert weigh(data, Limits()) == (10 * len(data) + 5 * 200, 5)


@pytest.mark.parametrize(("letter", "factor"), [("a", 4), ("ж", 6), ("語", 6), ("🌊", 10)])
def test_a_body_weighs_by_its_widest_character_and_its_values(letter, factor):
    data = f'{{"a": [1, 2], "b": "{letter}"}}'.encode()
    assert weigh(data, Limits()) == (factor * len(data) + 4 * 200, 4)
