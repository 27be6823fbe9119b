"""A round keeps its place in the pool from lease to lease, and frees all that it holds."""

import asyncio
from contextlib import AsyncExitStack

import openai
import pytest

from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.continuing.test_repair import BROKEN, GOOD, REPAIR
from tests.continuing.writer import UNCOMPILED, content, holding, pool_of, stack
from tests.harness import TIDE, clients, eventually
from tests.telemetry.test_metrics import scrape, value
from tests.workers.engines.http_servers import LlamaCpp, VllmHttp

ONE_PLACE = {"pool": {"max_active": 1}}
ASKED = {"tools": [TIDE], "extra_body": {"thinking_token_budget": 5}}
CAUSES = {
    "worker_lost": {"text": "High water.", "break_at": 3},
    "thinking_budget": {"text": "<think>" + "x" * 99},
    "repair": {"text": BROKEN["missing"]},
    "repair at the end": {"text": BROKEN["unfinished"]},
}


async def shows(proxy, metric, count, **labels):
    async def check():
        return value(await scrape(proxy), metric, model="m", **labels) == count

    await eventually(check)


@pytest.mark.parametrize("cause", CAUSES)
async def test_a_round_that_goes_on_does_not_queue_again(model, cause):
    first = Reply(**CAUSES[cause], hold_at=2)
    async with stack(model, first, GOOD, "Next.", model_settings=ONE_PLACE, **REPAIR) as proxy:
        going_on = asyncio.create_task(proxy.chat(**ASKED))
        await first.held.wait()
        waiting = asyncio.create_task(proxy.chat())
        await shows(proxy, "proxy_queued_requests", 1)
        first.release()
        assert (await going_on).choices[0].finish_reason == "tool_calls"
        assert (await waiting).choices[0].message.content == "Next."


async def test_a_hang_up_in_a_continuation_frees_the_worker_and_the_place(model):
    async with stack(model, model_settings=ONE_PLACE, **REPAIR) as proxy:
        for first in CAUSES.values():
            for place in 0, 3:
                rest = Reply(GOOD, hold_at=place)
                proxy.worker.queue(Reply(**first), rest)
                asking = asyncio.create_task(proxy.streamed(**ASKED))
                await rest.held.wait()
                asking.cancel()
                await proxy.worker.requests[-1].ended.wait()
        proxy.worker.queue(Reply("High", break_at=2), Reply(refuse=400), "Noon.")
        with pytest.raises(openai.InternalServerError):
            await proxy.chat()
        assert (await proxy.chat()).choices[0].message.content == "Noon."
        await shows(proxy, "proxy_worker_active_requests", 0, worker=proxy.worker.url)


async def test_a_hang_up_in_the_wait_for_a_worker_frees_the_place(model):
    async with pool_of(model, 1, max_active=1, resume_timeout=600) as (proxy, workers):
        chunks, worker = await holding(proxy, workers)
        await worker.stop()
        await shows(proxy, "proxy_worker_healthy", 0, worker=worker.url)
        await chunks.close()
        with pytest.raises(openai.InternalServerError, match="No worker"):
            await proxy.chat()


async def test_shutdown_ends_the_wait_for_a_worker(model):
    async with ScriptedWorker(model) as worker:
        entry = {"name": "m", "workers": [worker.url], "tokenizer": str(model)}
        settings = {"models": [entry | {"pool": {"resume_timeout": 600}}]}
        async with asyncio.timeout(120), AsyncExitStack() as running:
            url = await running.enter_async_context(running_proxy(settings))
            async with clients(url, worker) as proxy:
                chunks, _ = await holding(proxy, [worker])
                await worker.stop()
                await shows(proxy, "proxy_worker_healthy", 0, worker=worker.url)
                await running.aclose()
                with pytest.raises(openai.APIError, match="shutting down"):
                    await content(chunks)


async def test_a_grammar_goes_to_a_worker_that_takes_its_kind(model):
    def respond(got):
        return GOOD if got.grammar else BROKEN["missing"]

    async with VllmHttp(model) as able, LlamaCpp(model, respond=respond) as unable:
        able.respond = respond
        entry = {"name": "m", "workers": [able.url, unable.url], "tokenizer": str(model)}
        settings = {"models": [entry], "middleware": UNCOMPILED | REPAIR["middleware"]}
        async with running_proxy(settings) as url, clients(url, able) as proxy:
            await shows(proxy, "proxy_worker_healthy", 1, worker=unable.url)
            while not unable.requests:
                question = [{"role": "user", "content": f"Tide {len(able.requests)}?"}]
                (made,) = (await proxy.chat(question, tools=[TIDE])).choices[0].message.tool_calls
                assert made.function.arguments == '{"port": "Cork"}'
