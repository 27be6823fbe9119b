"""Requests that arrive together pause for each other on their way."""

import asyncio
import json
from urllib.parse import urlsplit

import pytest

from proxy.testing import Reply
from tests.harness import chat_bytes, eventually, stack


@pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])
async def test_each_gets_its_own_reply_while_others_hang_up_along_the_way(model, http):
    def respond(received):
        name = received.text.partition("<<")[2].partition(">>")[0]
        return Reply(f"For {name}.", hold_at=0 if "leaves" in name else None)

    def post(name, stream):
        messages = [{"role": "user", "content": f"<<{name}>>"}]
        return chat_bytes(
            {"messages": messages, "stream": stream}, headers=b"connection: close\r\n"
        )

    async with stack(model, respond=respond, server={"http": http}) as proxy:
        address = "127.0.0.1", urlsplit(proxy.url).port
        staying, leaving = [
            [await asyncio.open_connection(*address) for _ in range(12)] for _ in range(2)
        ]
        for at in range(12):
            staying[at][1].write(post(f"stays {at}", stream=False))
            leaving[at][1].write(post(f"leaves {at}", stream=at % 2 == 0))
        for _, writer in leaving:
            writer.close()
            await asyncio.sleep(0)

        for at, (reader, writer) in enumerate(staying):
            body = json.loads((await reader.read()).partition(b"\r\n\r\n")[2])
            writer.close()
            assert body["choices"][0]["message"]["content"] == f"For stays {at}."

        async def all_ended():
            return all(request.ended.is_set() for request in proxy.worker.requests)

        await eventually(all_ended)
