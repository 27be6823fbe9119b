"""A round outlives its worker, and the client cannot tell."""

import asyncio

import openai
import pytest

from proxy.testing import Reply, running_proxy
from tests.api.rig import think
from tests.continuing.writer import (
    at_every_cut,
    content,
    continuations,
    holding,
    pool_of,
    stack,
    wire,
    written,
)
from tests.grammar.oracle import Oracle
from tests.harness import TIDE, call, clients
from tests.workers.engines.http_servers import LlamaCpp
from tests.workers.engines.test_adapters import SERVERS

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
ANSWER = {"type": "json_schema", "json_schema": {"name": "a", "schema": PORT}}
THOUGHT = think("Hm, tides.")


@pytest.mark.parametrize(
    ("body", "content", "finish"),
    [
        ({"stop": "water 🌊"}, "High ", "stop"),
        ({"max_tokens": 20}, "High", "length"),
        ({"logprobs": True, "top_logprobs": 2}, "High water 🌊 at noon.", "stop"),
    ],
)
async def test_stops_limits_logprobs_and_usage_span_the_leases(model, body, content, finish):
    async with stack(model, model_settings={"pool": {"resumes": 1000}}) as proxy:
        said = await at_every_cut(proxy, THOUGHT + "High water 🌊 at noon.", **body)
    assert (said["content"], said["finish"]) == (content, finish)
    assert bool(said["logprobs"]) == ("logprobs" in body)


@pytest.mark.parametrize("kind", SERVERS)
async def test_no_cut_shows_on_any_protocol(model, kind):
    async with SERVERS[kind][0](model) as worker:
        entry = {"name": "m", "workers": [worker.url], "tokenizer": str(model)}
        async with running_proxy({"models": [entry | {"pool": {"resumes": 1000}}]}) as url:
            async with clients(url, worker) as proxy:
                said = await at_every_cut(proxy, THOUGHT + "Cóbh 🌊, at noon.")
    assert (said["reasoning_content"], said["content"]) == ("Hm, tides.", "Cóbh 🌊, at noon.")


async def test_a_killed_worker_hands_over_what_is_left_of_the_limits(model):
    async with pool_of(model, 2) as (proxy, workers):
        before = await continuations(proxy, "worker_lost")
        chunks, victim = await holding(proxy, workers, max_tokens=50, extra_body={"min_tokens": 8})
        await victim.stop()
        assert await content(chunks) == "water."
        assert await continuations(proxy, "worker_lost") == before + 1
    (got,) = next(worker for worker in workers if worker is not victim).requests
    assert (got.sampling.max_tokens, got.sampling.min_tokens) == (45, 3)


async def test_a_stalled_worker_is_left(model):
    async with pool_of(model, 2, silence_timeout=1) as (proxy, workers):
        chunks, stalled = await holding(proxy, workers)
        assert await content(chunks) == "water."
        await stalled.requests[0].ended.wait()


async def test_a_worker_that_drains_and_falls_silent_is_left(model):
    async with pool_of(model, 2, health_interval=0.05, health_timeout=1) as (proxy, workers):
        chunks, draining = await holding(proxy, workers)
        draining.healthy = False
        assert await content(chunks) == "water."
        assert len(draining.requests) == 1


async def test_the_only_worker_goes_on_when_it_returns(model):
    async with pool_of(model, 1) as (proxy, workers):
        chunks, worker = await holding(proxy, workers)
        await worker.stop()
        rest = asyncio.create_task(content(chunks))
        await asyncio.sleep(0.2)
        await worker.start()
        assert await rest == "water."


@pytest.mark.parametrize("pool", [{"resume_timeout": 0.1}, {"resumes": 0}])
async def test_with_no_worker_to_go_on_the_stream_ends_in_an_error(model, pool):
    async with pool_of(model, 1, **pool) as (proxy, workers):
        chunks, worker = await holding(proxy, workers)
        await worker.stop()
        with pytest.raises(openai.APIError, match="worker"):
            await content(chunks)


@pytest.mark.parametrize(("count", "reached"), [(3, 2), (6, 3)])
@pytest.mark.parametrize("survives", [0, 1], ids=["at once", "after a token"])
async def test_a_request_that_kills_workers_does_not_walk_the_pool(model, count, reached, survives):
    async with pool_of(model, count, resume_timeout=0.3) as (proxy, workers):
        async with asyncio.TaskGroup() as deaths:

            async def die(worker, reply):
                await reply.held.wait()
                await asyncio.sleep(0.05)
                await worker.stop()

            def poisoned(worker, got):
                reply = Reply("abc", hold_at=survives if written(got) else 1)
                deaths.create_task(die(worker, reply))
                return reply

            for worker in workers:
                worker.respond = lambda got, worker=worker: poisoned(worker, got)
            with pytest.raises(openai.InternalServerError):
                await proxy.chat()
        assert 2 <= sum(bool(worker.requests) for worker in workers) <= reached


async def test_a_cut_in_a_thought_takes_the_grammar_again(model):
    replies = Reply(THOUGHT, break_at="Hm,"), ' tides.\n</think>\n\n{"port": "Cork"}'
    async with stack(model, *replies) as proxy:
        assert (await wire(proxy, response_format=ANSWER))["content"] == '{"port": "Cork"}'
    grammar = Oracle(proxy.worker.requests[1].grammar)
    assert grammar.accepts(replies[1])
    assert not grammar.accepts(" tides.\n</think>\n\nCork")


async def test_every_grammar_for_the_rest_admits_the_rest(model):
    strict = {"type": "function", "function": TIDE["function"] | {"strict": True}}
    cases = [
        (THOUGHT + '{"port": "Cork"}', {"response_format": ANSWER}),
        (THOUGHT + call("get_tide", port="Cork"), {"tools": [TIDE], "tool_choice": "required"}),
        (THOUGHT + "So. " + call("get_tide", port="Cork"), {"tools": [strict]}),
    ]
    async with stack(model, model_settings={"pool": {"resumes": 1000}}) as proxy:
        for output, body in cases:
            proxy.worker.requests.clear()
            await at_every_cut(proxy, output, **body)
            bound = {written(x): x.grammar for x in proxy.worker.requests if x.grammar}
            assert {"", "<think>\nHm", THOUGHT} <= bound.keys()
            oracles = {grammar: Oracle(grammar) for grammar in {*bound.values()}}
            for done, grammar in bound.items():
                assert oracles[grammar].accepts(output.removeprefix(done)), done


async def test_a_round_of_which_nothing_was_sent_starts_over_under_its_grammar(model):
    async with stack(model, Reply("<thi", break_at=2), '{"port": "Cork"}') as proxy:
        said = await wire(proxy, response_format=ANSWER)
    first, second = proxy.worker.requests
    assert (second.ids, second.grammar) == (first.ids, first.grammar)
    assert (said["content"], said["usage"]["completion_tokens"]) == ('{"port": "Cork"}', 17)


@pytest.mark.parametrize(
    ("body", "start", "right", "wrong"),
    [
        ({"response_format": ANSWER}, '{"port": ', '"Cork"}', "7}"),
        ({"extra_body": {"structured_outputs": {"regex": "[0-9]{3}"}}}, "12", "3", "x"),
        ({"extra_body": {"structured_outputs": {"choice": ["ebb", "flood"]}}}, "fl", "ood", "y"),
        (
            {"tools": [TIDE], "tool_choice": "required"},
            '<tool_call>\n{"name": "get_tide", "arguments": {"port": ',
            '"Cork"}}\n</tool_call>',
            "[7]}}\n</tool_call>",
        ),
    ],
)
async def test_what_goes_on_without_its_grammar_is_checked(model, body, start, right, wrong):
    async with stack(model) as proxy:
        proxy.worker.queue(Reply(start + right, break_at=start), right)
        assert (await proxy.chat(**body)).choices[0].finish_reason in ("stop", "tool_calls")
        assert proxy.worker.requests[-1].grammar is None
        proxy.worker.queue(Reply(start + right, break_at=start), wrong)
        with pytest.raises(openai.InternalServerError, match="breaks its") as caught:
            await proxy.chat(**body)
    assert caught.value.code == "constraint_violated"


@pytest.mark.parametrize("feeds", [True, False])
async def test_a_server_that_can_be_fed_goes_on_under_the_grammar(model, feeds):
    async with LlamaCpp(model, Reply('{"port": "Cork"}', break_at='"Co'), 'rk"}') as worker:
        worker.feeds = feeds
        entry = {"name": "m", "workers": [worker.url], "tokenizer": str(model)}
        async with running_proxy({"models": [entry]}) as url, clients(url, worker) as proxy:
            assert (await wire(proxy, response_format=ANSWER))["content"] == '{"port": "Cork"}'
    first, second = worker.requests
    fed = (first.grammar, '{"port": "Co') if feeds else (None, None)
    assert (second.grammar, worker.fed) == fed


@pytest.mark.parametrize("shape", [{"grammar": 'root ::= "ebb tide"'}, {"regex": ".*</think>.*"}])
async def test_what_only_a_grammar_can_hold_does_not_go_on_without_it(model, shape):
    async with stack(model, Reply("ebb tide", break_at="ebb"), " flow") as proxy:
        with pytest.raises(openai.InternalServerError, match="scripted failure"):
            await proxy.chat(extra_body={"structured_outputs": shape})
    assert len(proxy.worker.requests) == 1


async def test_a_completion_goes_on(model):
    async with stack(model, Reply("one two", break_at="one"), " two") as proxy:
        reply = await proxy.client.completions.create(model="m", prompt="Count: ")
    assert (reply.choices[0].text, proxy.worker.requests[1].text) == ("one two", "Count: one")
