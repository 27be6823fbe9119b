"""A round outlives its worker, and the client cannot tell."""

import asyncio
import json
import re
from contextlib import AsyncExitStack, asynccontextmanager

import openai
import pytest

from proxy.core.items import Call, Turn
from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.api.rig import LEDGER, kinds, rigged, think
from tests.continuing.writer import OPENING, PAIRS, continuations, every_format, rest_of, written
from tests.grammar.oracle import Oracle
from tests.harness import ASK, TIDE, call, clients, eventually, stack
from tests.telemetry.test_metrics import scrape, value
from tests.workers.engines.http_servers import LlamaCpp
from tests.workers.engines.test_adapters import SERVERS

STRIDE = 12
SCRIPTS = []
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
ANSWER = {"type": "json_schema", "json_schema": {"name": "a", "schema": PORT}}
THOUGHT = think("Hm, tides.")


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
    after every twelfth from there."""
    end = len(proxy.worker.encode(output)) + 2
    proxy.worker.respond = lambda got: SCRIPTS[int(re.search(r"#(\d{6})", got.text)[1])](got)

    def ask(cuts):
        SCRIPTS.append(rest_of(proxy.worker, output, cuts, opening))
        return wire(proxy, f"#{len(SCRIPTS) - 1:06}", **body)

    cut = (ask(range(first, end, STRIDE)) for first in range(1, STRIDE + 1))
    whole, *others = await asyncio.gather(ask(()), *cut)
    assert others == [whole] * STRIDE
    return whole


async def test_no_cut_shows_in_any_format(tmp_path):
    turn = Turn("é.", "So.", (Call("a1B2c3D4e", "get_tide", '{"port": "🌊"}'),))

    async def check(name):
        said = await at_every_cut(
            proxy, PAIRS[name].write(turn), "Reply:", model=name, tools=[TIDE]
        )
        assert (said["reasoning_content"], said["finish"]) == ("é.", "tool_calls"), name
        assert json.loads(said["calls"][0].removeprefix("get_tide")) == {"port": "🌊"}, name

    async with every_format(tmp_path, pool={"resumes": 1000}) as proxy:
        await asyncio.gather(*map(check, PAIRS))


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


async def test_what_only_a_grammar_can_hold_does_not_go_on_without_it(model):
    ebnf = {"structured_outputs": {"grammar": 'root ::= "ebb tide"'}}
    async with stack(model, Reply("ebb tide", break_at="ebb"), " flow") as proxy:
        with pytest.raises(openai.InternalServerError, match="scripted failure"):
            await proxy.chat(extra_body=ebnf)
    assert len(proxy.worker.requests) == 1


async def test_a_completion_goes_on(model):
    async with stack(model, Reply("one two", break_at="one"), " two") as proxy:
        reply = await proxy.client.completions.create(model="m", prompt="Count: ")
    assert (reply.choices[0].text, proxy.worker.requests[1].text) == ("one two", "Count: one")


async def test_mcp_rounds_go_on_in_every_api_and_the_prompt_only_grows(tmp_path):
    adding = THOUGHT + call("add", a=1, b=2)
    replies = Reply(adding, break_at='"ad'), adding.partition('"ad')[2]
    replies += Reply("Three.", break_at=2), "ree."
    mcp = {"servers": {"ledger": LEDGER | {"attach": "always"}}}
    async with rigged(tmp_path, mcp=mcp) as rig:
        assert (await rig.response(*replies)).output_text == "Three."
        message = await rig.message(*replies)
        assert (kinds(message.content), message.content[1].text) == (["thinking", "text"], "Three.")
        rig.worker.queue(*replies)
        reply = await rig.openai.chat.completions.create(model="m", messages=ASK)
        assert reply.choices[0].message.content == "Three."
    prompts = [each.text for each in rig.worker.requests[-4:]]
    assert all(map(str.startswith, prompts[1:], prompts))
    assert "sum=3" in prompts[-1]
