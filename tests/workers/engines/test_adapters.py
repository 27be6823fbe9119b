"""One suite for every token-level protocol, each against a server with its engine's habits."""

import asyncio
import json
import re
from dataclasses import asdict

import pytest
from openai import AsyncOpenAI

from proxy.core.errors import (
    InvalidRequest,
    Overloaded,
    Unavailable,
    WorkerFailed,
    WorkerTimeout,
)
from proxy.core.request import Grammar
from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.workers.engines import grpc_servers, http_servers
from tests.workers.engines.jobs import Output, job, run

SERVERS = {
    "vllm-grpc": (ScriptedWorker, "vllm"),
    "vllm-http": (http_servers.VllmHttp, "vllm"),
    "vllm-native": (grpc_servers.VllmNative, "vllm-native"),
    "sglang-grpc": (grpc_servers.SglangGrpc, "sglang"),
    "sglang-http": (http_servers.SglangHttp, "sglang"),
    "sglang-http-incremental": (http_servers.SglangHttpIncremental, "sglang"),
    "sglang-native": (grpc_servers.SglangNative, "sglang-native"),
    "sglang-native-incremental": (grpc_servers.SglangNativeIncremental, "sglang-native"),
    "trtllm": (grpc_servers.Trtllm, "trtllm"),
    "llamacpp": (http_servers.LlamaCpp, "llamacpp"),
}
BROKEN = (WorkerFailed, Unavailable)


@pytest.fixture(params=SERVERS)
async def worker(request, folder):
    server, protocol = SERVERS[request.param]
    async with server(folder) as worker:
        worker.protocol = protocol
        yield worker


@pytest.fixture
async def adapter(worker, reach):
    return await reach(worker.url, protocol=worker.protocol)


def said(worker, output):
    return output.text or worker.decode([i for i in output.ids if i not in worker.eos_ids])


async def test_probing_finds_the_protocol_without_generating(worker, reach):
    adapter = await reach(worker.url)
    await adapter.check()
    info = await adapter.describe()
    assert (info.protocol, info.model, info.chat) == (worker.protocol, "scripted", False)
    assert 4090 <= info.context_length <= 4096
    assert info.vocab_size in (None, worker.vocab_size)
    assert worker.requests == []


async def test_an_unhealthy_worker_fails_its_check(worker, adapter):
    worker.healthy = False
    with pytest.raises(Unavailable):
        await adapter.check()


async def test_the_tokenizer_arrives_whole_or_not_at_all(worker, adapter, folder, tmp_path):
    offered = await adapter.fetch_tokenizer(tmp_path)
    assert offered == isinstance(worker, ScriptedWorker | grpc_servers.SglangGrpc)
    files = {path.name: path.read_bytes() for path in folder.iterdir()} if offered else {}
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("per_chunk", [1, 3, 1000])
async def test_each_token_arrives_once(worker, adapter, per_chunk):
    text = "<think>aaaa</think>Grüße, 世界 🌍" + "." * 140  # longer than any engine's default
    worker.queue(Reply(text, per_chunk=per_chunk))
    output = await run(adapter, job())
    assert said(worker, output) == text
    assert (output.count, output.finish) == (len(worker.encode(text)) + 1, "stop")
    assert output.ids[-1] == worker.eos_ids[0]


@pytest.mark.parametrize("logprobs", [None, 1])
async def test_output_that_gathers_during_a_rest_arrives_whole(worker, adapter, logprobs):
    """The rest is an hour long, so only the end of the output can end it."""
    text = "The tide turns at noon. " * 8
    worker.queue(reply := Reply(text, hold_at=1))
    chunks = await adapter.generate(job(logprobs=logprobs))
    output = Output()
    while not (output.ids or output.text):
        output.add(await chunks.read())
    reply.release()
    if chunks.caught_up():
        await chunks.rest(3600 if logprobs is None else 0.2)
    while output.finish is None:
        output.add(await chunks.read())
    chunks.cancel()
    assert (said(worker, output), output.count) == (text, len(text) + 1)
    assert [each.id for each in output.logprobs] == (output.ids if logprobs else [])


async def test_an_http_stream_that_floods_rests_no_more(folder, reach):
    """aiohttp stops reading once its buffer is full, so each rest would throttle the worker."""
    reply = Reply("x" * 1001, hold_at=1000)
    async with http_servers.VllmHttp(folder, reply) as worker:
        adapter = await reach(worker.url, protocol="vllm")
        chunks, output = await adapter.generate(job(max_tokens=2000)), Output()
        await reply.held.wait()
        while output.count < 1000:
            output.add(await chunks.read())
        await chunks.rest(3600)
        chunks.cancel()
    assert output.finish is None


async def test_the_length_limit_ends_the_output(worker, adapter):
    worker.queue("abcdefgh")
    output = await run(adapter, job(max_tokens=3))
    assert (said(worker, output), output.count, output.finish) == ("abc", 3, "length")


async def test_a_stop_token_ends_the_output(worker, adapter):
    worker.queue("ab!cdef")
    output = await run(adapter, job(stop_token_ids=(ord("!"),)))
    assert (output.ids, output.count, output.finish) == (list(b"ab!"), 3, "stop")
    assert "!" not in output.text


async def test_markers_that_are_special_tokens_show(worker, adapter):
    worker.queue("a<|call|>b")
    assert said(worker, await run(adapter, job(markers=["<|call|>"]))) == "a<|call|>b"


async def test_a_long_prompt_arrives_exactly(worker, adapter):
    worker.context_length, worker.vocab_size = 100_000, 3_000_000
    prompt = [(at * 7919) % 3_000_000 for at in range(29_000)]
    worker.queue("ok")
    await run(adapter, job(prompt, headers={"traceparent": "00-ab-cd-01"}))
    assert worker.requests[0].ids == prompt
    assert worker.requests[0].headers["traceparent"] == "00-ab-cd-01"


async def test_a_parameter_is_carried_or_declared_unsupported(worker, adapter):
    asked = {
        "max_tokens": 9,
        "min_tokens": 2,
        "temperature": 0.7,
        "top_p": 0.9,
        "top_k": 40,
        "min_p": 0.05,
        "frequency_penalty": -0.5,
        "presence_penalty": 1.5,
        "repetition_penalty": 1.1,
        "seed": 42,
        "logit_bias": {0: -100.0, 65: 2.5},
        "logprobs": 2,
        "ignore_eos": True,
    }
    worker.queue("ok")
    await run(adapter, job(**asked))
    got = asdict(worker.requests[0].sampling)
    lost = {name for name, value in asked.items() if got[name] != value}
    assert lost == (await adapter.describe()).unsupported


async def test_zero_and_unset_keep_their_meanings(worker, adapter):
    worker.queue("ok", "ok")
    await run(adapter, job())
    await run(adapter, job(temperature=0, top_p=0, top_k=-1, seed=0))
    unset, zero = (request.sampling for request in worker.requests)
    assert unset.temperature in (None, 1) and unset.seed is None and unset.logprobs is None
    assert zero.temperature == 0 and 0 < zero.top_p < 1e-4 and zero.top_k in (None, 0, -1)
    assert zero.seed == 0 or "seed" in (await adapter.describe()).unsupported


@pytest.mark.parametrize("seed", [-1, 2**63 - 1, -(2**63), 2**32])
async def test_huge_numbers_are_brought_into_range(worker, adapter, seed):
    worker.queue("ok")
    await run(adapter, job(seed=seed, top_k=2**40, max_tokens=2**40))
    got = worker.requests[0].sampling
    assert 0 <= (got.seed or 0) < 2**31 and got.top_k == got.max_tokens == 2**31 - 1


@pytest.mark.parametrize("count", [0, 2])
async def test_logprobs_follow_their_tokens(worker, adapter, count):
    worker.queue(Reply("xyz", per_chunk=2, eos=False))
    output = await run(adapter, job(logprobs=count))
    assert [(each.id, each.logprob, list(each.top)) for each in output.logprobs] == [
        (token, -0.5, [(token, -0.5), (ord("a"), -1.5)][:count]) for token in b"xyz"
    ]


async def test_cached_tokens_are_reported(worker, adapter):
    worker.queue("one", "two")
    first = await run(adapter, job(b"a" * 40))
    second = await run(adapter, job(b"a" * 40 + b"more"))
    assert (first.cached, second.cached) == (0, 32)


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("json_schema", '{"type":"integer"}'),
        Grammar("regex", "[a-z]+"),
        Grammar("grammar", 'root ::= "a"'),
        Grammar("structural_tag", '{"type":"structural_tag","format":{"type":"any_text"}}'),
        Grammar("json_object", ""),
    ],
    ids=lambda grammar: grammar.kind,
)
async def test_a_grammar_is_carried_or_refused(worker, adapter, grammar):
    worker.queue("ok")
    if grammar.kind not in (await adapter.describe()).grammars:
        with pytest.raises(InvalidRequest, match=grammar.kind):
            await run(adapter, job(grammar=grammar))
        assert worker.requests == []
        return
    await run(adapter, job(grammar=grammar))
    any_object = Grammar("json_schema", '{"type":"object"}')
    got = worker.requests[0].grammar
    assert got == grammar or (grammar.kind == "json_object" and got == any_object)


async def test_choices_stay_literal(worker, adapter):
    choices = ["a.c", 'say "x|y"', "c:\\d\n", "é (1)"]
    worker.queue("ok")
    await run(adapter, job(grammar=Grammar("choice", json.dumps(choices))))
    got = worker.requests[0].grammar
    if got.kind == "regex":
        assert [
            text for text in [*choices, "abc", 'y"'] if re.fullmatch(got.value, text)
        ] == choices
    elif got.kind == "grammar":
        assert got.value == r'root ::= "a.c" | "say \x22x|y\x22" | "c:\x5cd\x0a" | "é (1)"'
    else:
        assert json.loads(got.value) == choices


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, InvalidRequest),
        (429, Overloaded),
        (500, WorkerFailed),
        (503, Unavailable),
        (504, WorkerTimeout),
    ],
)
async def test_a_refusal_keeps_its_kind_and_reason(worker, adapter, status, error):
    worker.queue(Reply(refuse=status, message="the reason"))
    with pytest.raises(error, match="the reason"):
        await (await adapter.generate(job())).read()


async def test_a_failure_under_way_is_never_a_finish(worker, adapter):
    worker.queue(Reply("half of it", break_at="half", message="out of memory"))
    output = Output()
    with pytest.raises(WorkerFailed, match="out of memory"):
        await run(adapter, job(), output)
    assert said(worker, output) == "half"


async def test_cancelling_frees_the_worker(worker, adapter):
    worker.queue(Reply("never ends", hold_at=1))
    chunks = await adapter.generate(job())
    await chunks.read()
    chunks.cancel()
    chunks.cancel()
    await worker.requests[0].ended.wait()
    assert worker.requests[0].cancelled


async def test_giving_up_before_the_first_token_frees_the_worker(worker, adapter):
    worker.queue(reply := Reply("late", hold_at=0))
    waiting = asyncio.create_task(run(adapter, job()))
    await reply.held.wait()
    waiting.cancel()
    await worker.requests[0].ended.wait()
    assert worker.requests[0].cancelled
    with pytest.raises(asyncio.CancelledError):
        await waiting


async def test_closing_the_adapter_fails_its_readers(worker, adapter):
    worker.queue(reply := Reply("never ends", hold_at=1))
    reading = asyncio.create_task(run(adapter, job()))
    await reply.held.wait()
    await adapter.aclose()
    with pytest.raises(BROKEN):
        await reading
    with pytest.raises(Unavailable):
        await run(adapter, job())
    with pytest.raises(Unavailable):
        await adapter.check()


async def test_a_worker_that_dies_breaks_its_streams_and_serves_again(worker, adapter):
    worker.queue(Reply("never ends", hold_at=1), "back")
    chunks = await adapter.generate(job())
    await chunks.read()
    await worker.stop()
    with pytest.raises(BROKEN):
        await chunks.read()
    with pytest.raises(Unavailable) as down:
        await adapter.check()
    assert "127.0.0.1" not in down.value.message
    await worker.start()
    while True:
        try:
            await adapter.check()
            break
        except Unavailable:
            await asyncio.sleep(0.02)
    assert said(worker, await run(adapter, job())) == "back"


async def test_more_streams_than_a_default_connection_pool_run_at_once(worker, adapter):
    reply = Reply("ab", hold_at=1)
    worker.respond = lambda _: reply
    runs = asyncio.gather(*(run(adapter, job()) for _ in range(120)))
    await worker.received(120)
    reply.release()
    assert {said(worker, output) for output in await runs} == {"ab"}


async def test_a_thought_and_a_call_cross_the_whole_proxy(worker, folder):

    call = '{"name": "time", "arguments": {"city": "東京"}}'
    text = f"<think>\nHm.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    worker.queue(text)
    model = {"name": "model", "workers": [worker.url], "tokenizer": str(folder)}
    async with (
        running_proxy({"models": [model]}) as url,
        AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client,
    ):
        answer = await client.chat.completions.create(
            model="model",
            messages=[{"role": "user", "content": "Time?"}],
            tools=[{"type": "function", "function": {"name": "time", "parameters": {}}}],
        )
    message = answer.choices[0].message
    assert message.reasoning_content.strip() == "Hm." and not message.content
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "東京"}
    assert answer.usage.completion_tokens == len(worker.encode(text)) + 1
