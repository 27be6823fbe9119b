"""The workers of the mixed run: `python -m benchmarks.faults.model FOLDER PORT [chat]`.

The model obeys the last `[[order]]` in its prompt. It keeps no state, so any worker can write the
rest of a reply, and a client can tell from the answer what the prompt held.
"""

import asyncio
import base64
import json
import re
import sys
import time

from aiohttp import web

from proxy.testing import Received, Reply
from tests.harness import call
from tests.images.pictures import RED, png
from tests.images.seeing import IMAGE_TOKENS, PAD, SeeingWorker
from tests.mcp import raw
from tests.workers.engines.http_servers import HttpScript

RESULTS = {
    "a million rows": raw.rows(10**6),
    "160,000 rows": raw.rows(160_000),
    "200,000 blocks": raw.blocks(200_000),
    "300 levels": raw.structured(*raw.nested(300)),
    "an image of 20 MB": raw.reply(
        '{"content":[{"type":"image","mimeType":"image/png","data":"',
        base64.b64encode(png(RED, 1).ljust(300, b"\0")).decode(),
        ["AAAA", 5 * 10**6],
        '"}]}',
    ),
    "40 MB": raw.text(["0123456789", 4 * 10**6]),
}
_ORDER = re.compile(r"\[\[(\w+) ?([^\[\]]*)\]\]")
_UNKNOWN = re.compile("unknown|not known")
_TURN = "<|im_start|>assistant\n"


def words(seed: str, length: int) -> str:
    return (f"{seed}_" * (length // len(seed) + 1))[:length]


def respond(request: Received) -> Reply:
    prompt, _, done = request.text.rpartition(_TURN)
    *_, order = None, *_ORDER.finditer(prompt)
    after = prompt[order.end() :] if order else ""
    answered = "<tool_response>" in after
    text, pace = "ok", 0.0
    match order and (order[1], *order[2].split("|")):
        case "say", seed, length, seconds:
            text, pace = words(seed, int(length)), float(seconds) / int(length)
        case "write", piece, count:
            text = piece.replace("(", "[").replace(")", "]") * int(count)
        case "count", _:
            text = str(prompt.count("[[count"))
        case "seen", seed:
            text = str(prompt.count(seed))
        case "look", _:
            text = str(prompt.count(PAD) // IMAGE_TOKENS)
        case "book", key, until if answered:  # It is slow until the client has timed out.
            lost = "unknown" if _UNKNOWN.search(after) else "no receipt"
            text = "booked" if f"receipt {key}" in after else lost
            pace = max(float(until) - time.monotonic(), 0) / 4
        case "book", key, _:
            text = call("book", key=key)
        case "fetch", name if not answered:
            text = call("write", messages=[RESULTS[name]])
        case "find", name, _ if not answered:
            text = call("tool_search", query=name)
        case "find", name, key if after.count("<tool_response>") == 1:
            text = call(name, key=key) if f'Tool available: {{"name": "{name}"' in after else "none"
        case "find", _, key:
            text = "booked" if f"receipt {key}" in after else "no receipt"
        case "calls", count:
            text = call("f") * int(count)
        case "argue", count:
            text = call("f", rows=[0] * int(count))
    return Reply(text.removeprefix(done), pace=pace, per_chunk=1 if pace else 16)


class Upstream(HttpScript):
    """A chat upstream that does not read its chats. To a short request for an embedding, it gives
    back the input, and one number more than `dimensions`."""

    def routes(self):
        return [web.post("/v1/chat/completions", self.chat), web.post("/v1/embeddings", self.embed)]

    async def embed(self, http):
        asked = json.loads(data) if len(data := await http.read()) < 1000 else {}
        vector = b"0.0123456," * asked.get("dimensions", 0)
        answer = b'{"data":[%b0],"input":%b}' % (vector, json.dumps(asked.get("input")).encode())
        return web.Response(body=answer, content_type="application/json")

    async def chat(self, http):
        async def events():
            yield {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]}

        async for _ in http.content.iter_any():
            pass
        return await self.stream(http, events())


async def serve(folder: str, port: str, kind: str = "tokens") -> None:
    server = Upstream if kind == "chat" else SeeingWorker
    async with server(folder, respond=respond, port=int(port)) as worker:
        while True:
            await asyncio.sleep(1)
            worker.requests.clear()
            getattr(worker, "images", []).clear()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
