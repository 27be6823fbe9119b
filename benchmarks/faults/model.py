"""The workers of the mixed run: `python -m benchmarks.faults.model FOLDER PORT [chat]`.

The model obeys the last `[[order]]` in its prompt. It keeps no state, so any worker can write the
rest of a reply, and a client can tell from the answer what the prompt held.
"""

import asyncio
import json
import re
import sys
import time

from aiohttp import web

from proxy.testing import Received, Reply
from tests.harness import call
from tests.images.seeing import IMAGE_TOKENS, PAD, SeeingWorker
from tests.mcp import raw
from tests.workers.engines.http_servers import HttpScript

RESULTS = {
    "a million rows": raw.rows(10**6),
    "160,000 rows": raw.rows(160_000),
    "200,000 blocks": raw.blocks(200_000),
    "300 levels": raw.structured(*raw.nested(300)),
    "40 MB": raw.text(["0123456789", 4 * 10**6]),
}
_ORDER = re.compile(r"\[\[(\w+) ?([^\[\]]*)\]\]")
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
            text = "booked" if f"receipt {key}" in after else "unknown"
            pace = max(float(until) - time.monotonic(), 0) / 4
        case "book", key, _:
            text = call("book", key=key)
        case "fetch", name if not answered:
            text = call("write", messages=[RESULTS[name]])
        case "calls", count:
            text = call("f") * int(count)
        case "argue", count:
            text = call("f", rows=[0] * int(count))
    return Reply(text.removeprefix(done), pace=pace, per_chunk=1 if pace else 16)


class Upstream(HttpScript):
    """A chat upstream that does not read its requests."""

    def routes(self):
        return [web.post(f"/v1/{path}", self.chat) for path in ("chat/completions", "embeddings")]

    async def chat(self, http):
        async def events():
            yield {"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}]}

        await http.read()
        if http.path.endswith("embeddings"):
            return web.Response(text=json.dumps({"data": "ok"}), content_type="application/json")
        return await self.stream(http, events())


async def serve(folder: str, port: str, kind: str = "tokens") -> None:
    server = Upstream if kind == "chat" else SeeingWorker
    async with server(folder, respond=respond, port=int(port)) as worker:
        while True:
            await asyncio.sleep(1)
            worker.requests.clear()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
