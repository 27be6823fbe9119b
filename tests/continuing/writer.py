"""A scripted model that can take up a reply where its prompt leaves off, as a real one does."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager

from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests import harness
from tests.harness import clients, eventually
from tests.telemetry.test_metrics import scrape, value

OPENING = "<|im_start|>assistant\n"
STRIDE = 5
SCRIPTS = []
UNCOMPILED = {"constraints": {"compile_seconds": 0}}
"""Checking grammars would start a process for each proxy. The tests' oracle compiles them."""


def stack(model, *replies, middleware=None, **options):
    return harness.stack(model, *replies, middleware=UNCOMPILED | (middleware or {}), **options)


def written(received, opening=OPENING):
    """The part of the reply that a request's prompt already holds."""
    return received.text.rpartition(opening)[2]


def rest_of(worker, output, cuts, opening):
    """Answers one request's leases with what is left of `output`. It fails once at each cut."""
    ids, ahead = worker.encode(output), iter(cuts)

    def respond(received):
        start = worker.encode(received.text[: received.text.rindex(opening) + len(opening)])
        done, cut = received.ids[len(start) :], next(ahead, None)
        assert done == ids[: len(done)]
        return Reply(ids=ids[len(done) :], break_at=cut and cut - len(done), per_chunk=STRIDE)

    return respond


async def continuations(proxy, cause):
    return value(await scrape(proxy), "proxy_continuations_total", cause=cause)


async def wire(proxy, question="Hi", **body):
    """All that a stream says, whatever its deltas were."""
    body = {"model": "m", "messages": [{"role": "user", "content": question}]} | body
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    said = {"content": "", "reasoning_content": "", "calls": [], "logprobs": []}
    async with proxy.http.post("/v1/chat/completions", json=body) as reply:
        assert reply.ok, await reply.text()
        lines = re.findall(r"^data: ({.*)$", await reply.text(), re.M)
    for chunk in map(json.loads, lines):
        assert "error" not in chunk
        if usage := chunk.get("usage"):
            said["usage"] = usage | {"prompt_tokens_details": None}
        for choice in chunk["choices"]:
            for key in ("content", "reasoning_content"):
                said[key] += choice["delta"].get(key) or ""
            for each in choice["delta"].get("tool_calls") or ():
                said["calls"] += [""] * (each["index"] + 1 - len(said["calls"]))
                said["calls"][each["index"]] += "".join(each["function"].values())
            said["logprobs"] += (choice.get("logprobs") or {}).get("content") or ()
            said["finish"] = choice["finish_reason"]
    return said


async def at_every_cut(proxy, output, opening=OPENING, **body):
    """The reply, after a check that no cut changes it. Request `n` is cut after token `n`, and
    after every fifth from there."""
    end = len(proxy.worker.encode(output)) + 2
    proxy.worker.respond = lambda got: SCRIPTS[int(re.search(r"#(\d{6})", got.text)[1])](got)

    def ask(cuts):
        SCRIPTS.append(rest_of(proxy.worker, output, cuts, opening))
        return wire(proxy, f"#{len(SCRIPTS) - 1:06}", **body)

    cut = (ask(range(first, end, STRIDE)) for first in range(1, STRIDE + 1))
    whole, *others = await asyncio.gather(ask(()), *cut)
    assert others == [whole] * STRIDE
    return whole


@asynccontextmanager
async def pool_of(model, count, **pool):
    async with AsyncExitStack() as exits:
        workers = [await exits.enter_async_context(ScriptedWorker(model)) for _ in range(count)]
        entry = {"name": "m", "workers": [x.url for x in workers], "tokenizer": str(model)}
        url = await exits.enter_async_context(running_proxy({"models": [entry | {"pool": pool}]}))
        proxy = await exits.enter_async_context(clients(url, None))

        async def all_up():
            page = await scrape(proxy)
            return all(value(page, "proxy_worker_healthy", worker=x.url) for x in workers)

        await eventually(all_up)
        yield proxy, workers


async def holding(proxy, workers, **options):
    """A reply under way, and the worker that has stopped in the middle of it."""
    first = Reply("High water.", hold_at="High ")
    for worker in workers:
        worker.respond = lambda got: "water." if written(got) == "High " else first
    chunks = await proxy.chat(stream=True, **options)
    text = ""
    while text != "High ":
        text += (await anext(chunks)).choices[0].delta.content or ""
    return chunks, next(worker for worker in workers if worker.requests)


async def content(chunks):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
