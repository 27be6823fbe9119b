"""A broken call is written again under a grammar, and the client sees only the good one."""

import json

import pytest

from proxy import ConfigError
from proxy.testing import Reply, write_model
from tests.api.rig import think
from tests.continuing.writer import (
    continuations,
    stack,
    written,
)
from tests.grammar.oracle import Oracle
from tests.harness import TIDE, WIND, call

REPAIR = {"middleware": {"tool_calls": {"repair": True}}}
GOOD = call("get_tide", port="Cork")
BEFORE = think("Hm.") + "Let me look.\n"
BROKEN = {
    "missing": call("get_tide"),
    "mistyped": call("get_tide", port=[7]),
    "undeclared": call("get_tides", port="Cork"),
    "bad arguments": '<tool_call>\n{"name": "get_tide", "arguments": {"port": Cork}}\n</tool_call>',
    "bad envelope": '<tool_call>\n{name: get_tide, port: "Cork"}\n</tool_call>',
    "unfinished": '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Co',
}


def calls(completion):
    found = completion.choices[0].message.tool_calls or ()
    return [(x.function.name, json.loads(x.function.arguments)) for x in found]


@pytest.mark.parametrize("per_chunk", [1, 1000])
async def test_each_kind_of_fault_is_repaired(model, per_chunk):
    async with stack(model, **REPAIR) as proxy:
        before = await continuations(proxy, "repair")
        for kind, broken in BROKEN.items():
            for ask in proxy.chat, proxy.streamed:
                proxy.worker.queue(Reply(BEFORE + broken, per_chunk=per_chunk), GOOD)
                reply = await ask(tools=[TIDE, WIND])
                (choice,) = reply.choices
                assert calls(reply) == [("get_tide", {"port": "Cork"})], kind
                assert choice.message.content.strip() == "Let me look.", kind
                assert (choice.message.reasoning_content, choice.finish_reason) == (
                    "Hm.",
                    "tool_calls",
                )
                assert written(proxy.worker.requests[-1]) == BEFORE, kind
                if reply.usage:
                    tokens = len(proxy.worker.encode(BEFORE + GOOD)) + 1
                    assert reply.usage.completion_tokens == tokens
        assert await continuations(proxy, "repair") == before + 2 * len(BROKEN)
    grammar = Oracle(proxy.worker.requests[-1].grammar)
    assert grammar.accepts(GOOD)
    assert grammar.accepts(GOOD + "\n" + call("get_wind", port="Cork"))
    assert not any(map(grammar.accepts, ["", "Sorry.", *BROKEN.values()]))


async def test_a_good_call_takes_one_round_and_no_grammar_and_arrives_whole(model):
    async with stack(model, BEFORE + GOOD, **REPAIR) as proxy:
        chunks = [chunk async for chunk in await proxy.chat(tools=[TIDE], stream=True)]
    assert [each.grammar for each in proxy.worker.requests] == [None]
    deltas = [x.function.arguments for c in chunks for x in c.choices[0].delta.tool_calls or ()]
    assert [*filter(None, deltas)] == ['{"port": "Cork"}']


async def test_text_flows_while_a_call_is_held(model):
    reply = Reply("Look.\n" + GOOD, hold_at='"Co')
    async with stack(model, reply, **REPAIR) as proxy:
        chunks, text = await proxy.chat(tools=[TIDE], stream=True), ""
        while text != "Look.":
            text += (await anext(chunks)).choices[0].delta.content or ""
        await chunks.close()
        await proxy.worker.requests[0].ended.wait()
    assert proxy.worker.requests[0].cancelled


@pytest.mark.parametrize("refused", [False, True], ids=["broken again", "refused"])
async def test_when_repair_fails_the_call_goes_out_as_written(model, refused):
    again = [Reply(refuse=400)] if refused else [BROKEN["mistyped"]] * 2
    async with stack(model, Reply(BROKEN["mistyped"] + " " * 30), *again, **REPAIR) as proxy:
        proxy.worker.respond = lambda _: ""
        reply = await proxy.chat(tools=[TIDE])
    assert calls(reply) == [("get_tide", {"port": [7]})]
    assert sum(bool(each.grammar) for each in proxy.worker.requests) == len(again)


async def test_a_call_cut_by_max_tokens_is_not_repaired(model):
    async with stack(model, GOOD, **REPAIR) as proxy:
        (choice,) = (await proxy.chat(tools=[TIDE], max_tokens=47)).choices
    assert (choice.finish_reason, len(proxy.worker.requests)) == ("length", 1)
    assert choice.message.tool_calls[0].function.arguments == '{"port": "C'


async def test_markup_that_is_only_quoted_is_left_alone(model):
    text = "Write `<tool_call>{...}` to call."
    async with stack(model, text, **REPAIR) as proxy:
        assert (await proxy.chat(tools=[TIDE])).choices[0].message.content == text


@pytest.mark.parametrize("per_chunk", [1, 1000])
async def test_markup_in_an_inline_thought_or_a_constrained_answer_is_no_call(model, per_chunk):
    drafted = think(f"Maybe {GOOD} or not.")
    inline = {"tools": [TIDE], "extra_body": {"separate_reasoning": False}}
    shaped = {"tools": [TIDE], "response_format": {"type": "json_object"}}
    async with stack(model, **REPAIR) as proxy:
        for text, options in (drafted + "Noon.", inline), ('{"tag": "<tool_call>{x"}', shaped):
            proxy.worker.queue(Reply(text, per_chunk=per_chunk))
            assert (await proxy.chat(**options)).choices[0].message.content == text
        assert len(proxy.worker.requests) == 2
        proxy.worker.queue(Reply(drafted + BROKEN["bad envelope"], per_chunk=per_chunk), GOOD)
        assert calls(await proxy.chat(**inline)) == [("get_tide", {"port": "Cork"})]
    assert written(proxy.worker.requests[-1]) == drafted


@pytest.mark.parametrize("kind", ["missing", "bad envelope"])
async def test_of_two_equal_broken_calls_in_one_batch_the_first_is_repaired(model, kind):
    output = "\n".join(["So.", BROKEN[kind], call("get_tide", port="Hull"), BROKEN[kind]])
    async with stack(model, Reply(output, per_chunk=1000), GOOD, **REPAIR) as proxy:
        assert calls(await proxy.chat(tools=[TIDE])) == [("get_tide", {"port": "Cork"})]
    assert written(proxy.worker.requests[1]) == "So.\n"


async def test_a_token_that_spans_the_calls_start_is_cut_in_two(tmp_path):
    model = write_model(tmp_path, tokens=["é<tool"])
    async with stack(model, **REPAIR) as proxy:
        encode = proxy.worker.encode
        ids = [*b"Caf", *encode("é<tool"), *BROKEN["missing"].removeprefix("<tool").encode()]
        proxy.worker.queue(Reply(ids=ids), GOOD)
        reply = await proxy.chat(tools=[TIDE])
    assert (reply.choices[0].message.content, len(calls(reply))) == ("Café", 1)
    assert written(proxy.worker.requests[1]) == "Café"
    assert reply.usage.completion_tokens == len(encode("Café") + encode(GOOD)) + 1


async def test_usage_is_that_of_the_kept_output_and_the_first_prompt(model):
    stopped = Reply("So." + BROKEN["missing"] + "a <tool_ca b", per_chunk=1000)
    async with stack(model, BROKEN["missing"], GOOD, stopped, GOOD, **REPAIR) as proxy:
        usage = (await proxy.chat(tools=[TIDE])).usage
        assert (
            proxy.worker.requests[1].cached_tokens > 0 == usage.prompt_tokens_details.cached_tokens
        )
        usage = (await proxy.chat(tools=[TIDE], stop="<to")).usage
    assert usage.completion_tokens == len(proxy.worker.encode("So." + GOOD)) + 1


async def test_each_choice_is_repaired_on_its_own(model):
    async with stack(model, **REPAIR) as proxy:
        proxy.worker.respond = lambda got: (
            GOOD
            if got.grammar or got.sampling.seed == 1
            else f"{got.sampling.seed}" + BROKEN["missing"]
        )
        reply = await proxy.streamed(tools=[TIDE], n=3, seed=0)
    assert [x.message.content or "" for x in reply.choices] == ["0", "", "2"]
    assert {x.message.tool_calls[0].function.arguments for x in reply.choices} == {
        '{"port": "Cork"}'
    }


async def test_it_is_off_by_default(model):
    async with stack(model, BROKEN["mistyped"]) as proxy:
        assert calls(await proxy.chat(tools=[TIDE])) == [("get_tide", {"port": [7]})]


async def test_a_repair_outlives_its_worker(model):
    replies = BROKEN["missing"], Reply(GOOD, break_at='"Co'), GOOD.partition('"Co')[2]
    async with stack(model, *replies, **REPAIR) as proxy:
        assert calls(await proxy.chat(tools=[TIDE])) == [("get_tide", {"port": "Cork"})]


async def test_a_model_without_structural_tags_is_repaired_in_json(model):
    replies = "So.\n" + BROKEN["missing"], '{"name": "get_tide", "arguments": {"port": "Cork"}}'
    settings = {"grammar_backend": "guidance"}
    async with stack(model, *replies, model_settings=settings, **REPAIR) as proxy:
        reply = await proxy.chat(tools=[TIDE])
    assert calls(reply) == [("get_tide", {"port": "Cork"})]
    assert reply.choices[0].message.content.strip() == "So."
    assert proxy.worker.requests[1].grammar.kind == "json_schema"


async def test_it_needs_the_constraint_injector(model):
    middleware = REPAIR["middleware"] | {"constraints": {"enabled": False}}
    with pytest.raises(ConfigError, match=r"needs middleware\.constraints"):
        async with stack(model, middleware=middleware):
            pass
