"""Requests that share one HTTP/2 connection, which only hypercorn serves."""

import asyncio

import httpx2
import openai

from proxy.testing import Reply
from tests.harness import ASK, stack

CHAT = "/v1/chat/completions"
BODY = {"model": "m", "messages": ASK}


def http2(proxy):
    return httpx2.AsyncClient(base_url=proxy.url, http1=False, http2=True, timeout=60)


async def test_streams_share_a_connection_until_it_closes(model):
    replies = [Reply("High water", hold_at=4) for _ in range(3)]
    async with stack(model, *replies) as proxy:
        async with http2(proxy) as http:
            client = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="-", http_client=http)
            streams = [await client.chat.completions.create(**BODY, stream=True) for _ in replies]
            assert streams[0].response.http_version == "HTTP/2"
            replies[1].release()
            text = [chunk.choices[0].delta.content or "" async for chunk in streams[1]]
            assert "".join(text) == "High water"
        for request in proxy.worker.requests:
            await request.ended.wait()
        assert [request.cancelled for request in proxy.worker.requests] == [True, False, True]


async def test_a_slow_upload_that_is_refused_spares_the_other_streams(model):
    async def slowly():
        for _ in range(30):
            yield b" " * 1024
            await asyncio.sleep(0.1)

    reply = Reply("Noon.", hold_at=1)
    async with stack(model, reply, limits={"body_mb": 0.001}) as proxy, http2(proxy) as http:
        async with http.stream("POST", CHAT, json=BODY | {"stream": True}) as other:
            headers = {"content-type": "application/json"}
            assert (await http.post(CHAT, content=slowly(), headers=headers)).status_code == 413
            reply.release()
            assert (await other.aread()).endswith(b"data: [DONE]\n\n")


async def test_the_authority_is_checked_as_the_host(model):
    async with stack(model) as proxy, http2(proxy) as http:
        assert (await http.get("/v1/models")).status_code == 200
        assert (await http.get("/v1/models", headers={"host": "page.example"})).status_code == 403
