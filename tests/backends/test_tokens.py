"""The token stage: what a worker is sent, and what its ids become."""

import random
from dataclasses import replace

import pytest

from proxy import Round
from proxy.backends.tokens.backend import TokenBackend
from proxy.config.models import ModelSettings
from proxy.core.errors import InvalidRequest
from proxy.core.events import (
    CallEnd,
    Finish,
    Logprobs,
    Span,
    Started,
    TextDelta,
    ThoughtDelta,
    Usage,
)
from proxy.core.request import Prompt, Tool
from proxy.formats import Formats, OpaqueFormat
from proxy.testing import Reply, ScriptedWorker, write_model
from tests.workers.engines.grpc_servers import SglangGrpc
from tests.workers.pool.rig import content, drain, rig, spelled

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "END"}}\n</tool_call>'
TOOLS = {"tools": (Tool("f"),)}


@pytest.fixture
async def stage(folder, one):
    async with rig(folder, one) as made:
        yield made


@pytest.mark.parametrize("per_chunk", [1, 3, 100])
async def test_a_round_is_the_same_however_ids_are_batched(stage, one, per_chunk):
    text = "<think>hm 🤔</think>né 東京"
    one.queue(Reply(text, per_chunk=per_chunk))
    events = await stage.run("Hello")
    assert events[0] == Started(5)
    assert spelled(events) == text
    assert content(events) == "né 東京"
    finish = events[-1]
    assert (finish.reason, finish.usage) == ("stop", Usage(5, 20, 0, 9))
    assert list(finish.generation.ids) == [*one.encode(text), *one.eos_ids]
    assert finish.generation.worker == one.url


async def test_no_batching_changes_the_labels_or_the_count_of_thought(stage, one):
    rng = random.Random(1)
    parts = ["<think>", "</think>", "</thi", "nk>", "\n", " ", "word", "é", "<", "`", CALL]
    for _ in range(60):
        text = rng.choice(["<think>", ""]) + "".join(rng.choices(parts, k=12))
        readings = []
        for per_chunk in 1, rng.randint(2, 9), 1000:
            one.queue(Reply(text, per_chunk=per_chunk))
            events = await stage.run("Hello", request=TOOLS)
            readings.append((spelled(events), content(events), events[-1].usage.reasoning))
        assert readings[0][0] == text
        assert readings[1:] == readings[:2], text


async def test_a_thought_between_calls_counts_the_same_wherever_a_batch_ends(stage, one):
    text, counts = f"{CALL}\n<think>some more</think>{CALL}", set()
    for per_chunk in range(1, 30):
        one.queue(Reply(text, per_chunk=per_chunk))
        events = await stage.run("Hello", request=TOOLS)
        inner = [each for event in events if type(event) is Span for each in event.events]
        assert [x.call.arguments for x in inner if type(x) is CallEnd] == ['{"a": "END"}'] * 2
        counts.add(events[-1].usage.reasoning)
    assert counts == {len("some more") + 2}


async def test_an_opener_in_several_tokens_counts_the_same_wherever_a_batch_ends(stage, one):
    ids = [*one.encode("<thi"), *one.encode("nk>some thought</think>text")]
    counts = set()
    for per_chunk in range(1, 12):
        one.queue(Reply(ids=ids, per_chunk=per_chunk))
        counts.add((await stage.run("Hello", request=TOOLS))[-1].usage.reasoning)
    assert counts == {len("some thought") + 2}


async def test_many_ids_in_a_chunk_give_one_merged_batch(stage, one):
    one.queue(Reply("<think>a thought</think>some text", per_chunk=100))
    async with await stage.open() as stream:
        batch = await anext(stream)
    assert TextDelta("some text") in batch
    assert Span("thought", "a thought", (ThoughtDelta("a thought"),)) in batch


async def test_a_character_cut_by_the_length_is_marked(stage, one):
    one.queue("a東")
    events = await stage.run(max_tokens=3)
    assert (content(events), events[-1].reason) == ("a\ufffd", "length")


async def test_ending_on_the_last_allowed_token_is_a_stop(stage, one):
    one.queue("ab")
    assert (await stage.run(max_tokens=3))[-1].reason == "stop"


async def test_cached_tokens_are_reported(stage):
    await stage.run("x" * 40)
    assert (await stage.run("x" * 40))[-1].usage.cached == 32


async def test_defaults_come_from_the_request_the_operator_and_the_model(tmp_path):
    folder = write_model(tmp_path, sampling={"temperature": 0.6, "top_p": 0.9, "top_k": 20})
    async with (
        ScriptedWorker(folder, "ok") as worker,
        rig(folder, worker, sampling={"temperature": 0.3, "top_p": 0.5}) as stage,
    ):
        await stage.run(temperature=0)
    sent = worker.requests[0].sampling
    assert (sent.temperature, sent.top_p, sent.top_k) == (0, 0.5, 20)


@pytest.mark.parametrize(
    ("options", "asked", "sent"),
    [
        ({}, {}, 4086),
        ({}, {"max_tokens": 4086}, 4086),
        ({}, {"max_tokens": 9000, "clamp": True}, 4086),
        ({"context_length": 100}, {}, 90),
        ({"context_length": 100}, {"request": {"round": Round(reserve=512)}}, 90),
        ({"context_length": 9000}, {}, 4086),
        ({"sampling": {"max_tokens": 50}}, {}, 50),
        ({"sampling": {"max_tokens": 9000}}, {}, 4086),
    ],
)
async def test_the_length_fits_the_context(folder, one, options, asked, sent):
    async with rig(folder, one, **options) as stage:
        await stage.run("x" * 10, **asked)
    assert one.requests[0].sampling.max_tokens == sent


@pytest.mark.parametrize(
    ("text", "asked", "param", "code"),
    [
        ("x" * 4096, {}, "items", "context_length_exceeded"),
        ("x" * 10, {"max_tokens": 4087}, "max_tokens", "context_length_exceeded"),
        (
            "x" * 4000,
            {"request": {"round": Round(reserve=100)}, "clamp": True},
            "items",
            "context_length_exceeded",
        ),
        ("x", {"max_tokens": 2, "min_tokens": 3}, "min_tokens", "invalid_request"),
        ("x", {"logit_bias": {99999: 1}}, "logit_bias", "invalid_request"),
        ("x", {"stop_token_ids": (-1,)}, "stop_token_ids", "invalid_request"),
        ("", {}, "items", "invalid_request"),
    ],
    ids=range(7),
)
async def test_a_bad_request_reaches_no_worker(stage, one, text, asked, param, code):
    with pytest.raises(InvalidRequest) as caught:
        await stage.run(text, **asked)
    assert (caught.value.param, caught.value.code) == (param, code)
    assert not one.requests
    assert await stage.active() == [0]


async def test_the_models_end_of_turn_stops_a_worker_that_lacks_it(tmp_path):
    ours = write_model(tmp_path / "ours")
    theirs = write_model(tmp_path / "theirs", eos="<|endoftext|>")
    async with ScriptedWorker(theirs, "done<|im_end|>more") as worker, rig(ours, worker) as stage:
        assert content(await stage.run()) == "done"
    assert worker.decode(worker.requests[0].output) == "done<|im_end|>"


async def test_a_stop_id_is_counted_and_not_shown(stage, one):
    one.queue("ab.cd")
    events = await stage.run(stop_token_ids=(ord("."),))
    assert (content(events), events[-1].usage.completion) == ("ab", 3)


async def test_ignore_eos_runs_past_the_end_of_turn(stage, one):
    one.queue("a<|im_end|>bc")
    assert content(await stage.run(ignore_eos=True, max_tokens=3)) == "ab"


async def test_special_tokens_show_only_when_they_are_markers(tmp_path):
    folder = write_model(tmp_path, tokens=(), special=("<think>", "</think>", "<|pad|>"))
    text = "<think>a</think>b<|pad|><|im_start|>c"
    async with ScriptedWorker(folder, text) as worker, rig(folder, worker) as stage:
        events = await stage.run()
    assert (spelled(events), content(events)) == ("<think>a</think>bc", "bc")


async def test_a_plugin_may_ask_for_every_special_token(folder, one):
    class Parser:
        def feed(self, text):
            return [TextDelta(text)]

        def finish(self, *_):
            return []

    one.queue("a<|im_start|>b")
    plugin = OpaqueFormat(name="x", parser=lambda _: Parser(), special_tokens=True)
    async with rig(folder, one) as made:
        model = replace(made.model, formats=Formats(plugin))
        settings = ModelSettings(name="m", workers=[one.url])
        made.stage = TokenBackend(made.pool, model, await made.pool.info(), settings)
        assert content(await made.run(request=TOOLS)) == "a<|im_start|>b"


async def test_a_completion_is_not_parsed(stage, one):
    one.queue("<think>a</think>" + CALL)
    events = await stage.run(request={"raw": "Hi", **TOOLS})
    assert content(events) == "<think>a</think>" + CALL
    assert events[-1].usage.reasoning == 0


async def test_a_prompt_may_open_the_thought(stage, one):
    one.queue("hm</think>Hi")
    events = await stage.run(request={"prompt": Prompt([1], opening="<think>\n")})
    assert (content(events), events[-1].usage.reasoning) == ("Hi", 3)


@pytest.mark.parametrize("per_chunk", [1, 100])
@pytest.mark.parametrize(
    ("text", "stops", "kept", "matched", "count"),
    [
        ("one END two", ("END",), "one ", "END", 7),
        ("EN ENEND.", ("END",), "EN EN", "END", 8),
        ("almost EN", ("END",), "almost EN", None, 10),
        ("abcd", ("abcd", "bc"), "a", "bc", 3),
        ("a東京b", ("京",), "a東", "京", 7),
        # The scanner holds whitespace back until it sees what follows.
        ("line\n\n\nnext", ("\n",), "line", "\n", 5),
        ("line\n", ("\n",), "line", "\n", 5),
        ("<think>END</think>so END!", ("END",), "so ", "END", 11),
        (CALL, ("END",), "", None, 45),
        ("text", ("",), "text", None, 5),
    ],
)
async def test_stop_strings_match_content(stage, one, per_chunk, text, stops, kept, matched, count):
    one.queue(Reply(text, per_chunk=per_chunk))
    events = await stage.run(stop=stops, request=TOOLS)
    finish = events[-1]
    assert (content(events), finish.stop, finish.usage.completion) == (kept, matched, count)
    assert finish.reason == "stop"


async def test_stop_strings_agree_with_a_plain_search(stage, one):
    rng = random.Random(7)

    def word(most):
        return "".join(rng.choices("ab \n", k=rng.randint(1, most)))

    for _ in range(60):
        text, stops = "x" + word(14) + "x", (word(4), word(5))
        one.queue(Reply(text, per_chunk=rng.randint(1, 6)))
        found = [(text.index(s) + len(s), text.index(s)) for s in stops if s in text]
        end, at = min(found, default=(len(text) + 1, len(text)))
        events = await stage.run(stop=stops)
        assert (content(events), events[-1].usage.completion) == (text[:at], end)


async def test_a_stop_string_frees_the_worker_before_the_stream_is_closed(stage, one):
    one.queue(Reply("a END b", hold_at="END "))
    stream = await stage.open(stop=("END",))
    assert isinstance([events async for events in stream][-1][-1], Finish)
    await one.requests[0].ended.wait()
    assert one.requests[0].cancelled


async def test_stop_strings_wait_for_min_tokens(stage, one):
    one.queue("a.b.c.d")
    assert content(await stage.run(stop=(".",), min_tokens=3)) == "a.b"


async def test_logprobs_spell_the_output(stage, one):
    one.queue(Reply("hé", per_chunk=2))
    events = await stage.run(logprobs=2)
    tokens = [token for event in events if isinstance(event, Logprobs) for token in event.tokens]
    assert b"".join(token.token for token in tokens) == "hé".encode()
    assert [(top.token, top.logprob) for top in tokens[0].top] == [(b"h", -0.5), (b"a", -1.5)]


async def test_logprobs_end_at_a_stop_string(stage, one):
    one.queue(Reply("ab.cd", per_chunk=100))
    *_, logprobs, _ = await stage.run(logprobs=0, stop=(".",))
    assert [token.token for token in logprobs.tokens] == [b"a", b"b", b"."]


async def test_unknown_fields_are_named_in_a_warning(stage):
    stream = await stage.open(request={"extra": {"mirostat": 2}})
    await drain(stream)
    assert ["mirostat" in warning for warning in stream.warnings] == [True]


async def test_a_parameter_that_the_protocol_cannot_carry_is_named_when_asked_for(folder):
    async with SglangGrpc(folder, "a", "b") as worker, rig(folder, worker) as stage:
        plain, seeded = await stage.open(), await stage.open(seed=0)
        await drain(plain)
        await drain(seeded)
    assert plain.warnings == []
    assert seeded.warnings == ["seed was ignored: the sglang protocol cannot carry it"]
