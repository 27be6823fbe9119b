"""The ordinary work of the mixed run. Each kind checks its own answers."""

import asyncio
import random
import secrets
import time

import openai

from benchmarks.faults.client import (
    APIS,
    CHAT,
    RESPONSES,
    Client,
    asking,
    expect,
    said,
    turn,
    user,
)
from benchmarks.faults.inputs import image, text, tool
from benchmarks.faults.model import words
from tests.images.pictures import png
from tests.mcp.servers import Harbour

CHAIN = 200
_HARBOUR = {"type": "mcp", "server_label": "harbour", "allowed_tools": ["book"]}


class Traffic:
    def __init__(self, client: Client, harbour: Harbour, gpt: openai.AsyncOpenAI) -> None:
        self._client, self._harbour, self._gpt = client, harbour, gpt
        self.running = True
        self.unknown = 0

    async def stream(self) -> None:
        api, seed = random.choice(APIS), secrets.token_hex(4)
        body = asking(api, f"[[say {seed}|60|4]]", stream=True)
        expect(await self._client.ask(api, body), words(seed, 60))

    async def short(self) -> None:
        api, seed = random.choice(APIS), secrets.token_hex(4)
        expect(await self._client.ask(api, asking(api, f"[[say {seed}|8|0]]")), seed)

    async def images(self) -> None:
        api, count = random.choice(APIS), random.randint(1, 4)
        parts = [image(api, png(random.randbytes(3))) for _ in range(count)]
        body = asking(api, [*parts, text(api, "[[look]]")])
        expect(await self._client.ask(api, body), str(count))

    async def retried(self) -> None:
        """The SDK times out in round 2, and sends the request again."""
        key, named = secrets.token_hex(8), random.random() < 0.5
        reply = await self._gpt.chat.completions.create(
            **asking(CHAT, f"[[book {key}|{time.monotonic() + 12}]]", tools=[_HARBOUR]),
            extra_headers={"Idempotency-Key": key} if named else {},
        )
        self._check_booking(key, reply.choices[0].message.content)

    async def approved(self) -> None:
        """The approval is sent twice, and the first time the client hangs up."""
        key, tools = secrets.token_hex(8), [_HARBOUR | {"require_approval": "always"}]
        order = f"[[book {key}|{time.monotonic() + 6}]]"
        asked = await self._client.post(RESPONSES, asking(RESPONSES, order, tools=tools))
        answer = {"type": "mcp_approval_response", "approve": True}
        answer["approval_request_id"] = asked["output"][-1]["id"]
        body = {
            "model": "m",
            "input": [answer],
            "tools": tools,
            "previous_response_id": asked["id"],
        }
        first = asyncio.create_task(self._client.post(RESPONSES, body))
        await asyncio.wait([first], timeout=4)
        first.cancel()
        self._check_booking(key, await self._client.ask(RESPONSES, body))

    def _check_booking(self, key: str, answer: str | None) -> None:
        """A call that a hang-up cut off has an unknown outcome, which is a right answer."""
        if answer == "unknown":
            self.unknown += 1
        else:
            expect((answer, self._harbour.count(f"booked {key}") > 0), ("booked", True))

    def chain(self):
        """Gives each turn of a long chain of responses."""
        link = {}

        async def take(number: int) -> None:
            body = asking(RESPONSES, "[[count]] " + "word " * 100, **link)
            reply = await self._client.post(RESPONSES, body, key="chains")
            link["previous_response_id"] = reply["id"]
            expect(said(RESPONSES, reply), str(number))

        return (take(number + 1) for number in range(CHAIN))

    def conversation(self):
        """As a chain, in a stored conversation."""
        named = {}

        async def take(number: int) -> None:
            if not named:
                named["conversation"] = (await self._client.post("conversations", {}))["id"]
            body = asking(RESPONSES, "[[count]]", stream=number % 2 == 0, **named)
            expect(await self._client.ask(RESPONSES, body), str(number))

        return (take(number + 1) for number in range(CHAIN // 4))

    async def websocket(self) -> None:
        """A chain that only its connection remembers."""
        link, seed = {"store": False}, secrets.token_hex(4)
        async with self._client.socket() as socket:
            for number in range(1, 6):
                for order, answer in (f"[[say {seed}|8|1]]", seed), ("[[count]]", str(number)):
                    events = await turn(socket, asking(RESPONSES, order, **link))
                    expect(said(RESPONSES, events), answer)
                    link["previous_response_id"] = events[-1]["response"]["id"]

    async def search(self) -> None:
        """The model finds a deferred tool and calls it: an MCP server's, and then the client's."""
        key, deferred = secrets.token_hex(8), {"defer_loading": True}
        body = asking(CHAT, f"[[find book|{key}]]", tools=[_HARBOUR | deferred])
        expect(
            (await self._client.ask(CHAT, body), self._harbour.count(f"booked {key}")),
            ("booked", 1),
        )
        tools = [tool(RESPONSES, f"f{at}", {"type": "object"}, **deferred) for at in range(50)]
        body = asking(RESPONSES, f"[[find f7|{key}]]", tools=[{"type": "tool_search"}, *tools])
        expect(await self._client.ask(RESPONSES, body), f'{{"key":"{key}"}}')

    async def routes(self) -> None:
        seed, post = secrets.token_hex(4), self._client.post
        expect((await post("embeddings", {"model": "upstream", "input": seed}))["input"], seed)
        tokens = (await post("/tokenize", {"model": "m", "content": seed}))["tokens"]
        expect((await post("/detokenize", {"model": "m", "tokens": tokens}))["text"], seed)

    async def compaction(self) -> None:
        """The model's summary obeys the last order, so it is known, and the next prompt has it."""
        seed = secrets.token_hex(4)
        long = {"role": "assistant", "content": "[[count]] " * 500}
        history = [user("Hi"), long, user(f"[[say {seed}|8|0]]"), long | {"content": "Done."}]
        body = {"model": "m", "input": history}
        short = (await self._client.post(f"{RESPONSES}/compact", body))["output"]
        for order, answer in ("[[count]]", "1"), (f"[[seen {seed}]]", "3"):
            body = {"model": "m", "input": [*short, user(order)]}
            expect(await self._client.ask(RESPONSES, body), answer)

    async def run(self, streams: int) -> None:
        async with asyncio.TaskGroup() as group:
            works = self.short, self.images, self.websocket, self.compaction, self.search
            for work in *works, self.routes, self.retried, self.approved:
                group.create_task(self._repeat(work.__name__, lambda work=work: [work()], 1))
            for turns in self.chain, self.conversation:
                group.create_task(self._repeat(turns.__name__, turns, 0.4))
            for _ in range(streams):
                group.create_task(self._repeat("stream", lambda: [self.stream()], 0.5))

    async def _repeat(self, kind: str, series, pause: float) -> None:
        while self.running:
            for work in series():
                outcome = await self._client.judge(kind, work)
                await asyncio.sleep(random.uniform(0, 2 * pause))
                if outcome != "ok" or not self.running:
                    break
