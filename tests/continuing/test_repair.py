"""A broken call is written again under a grammar, and the client sees only the good one."""

import json
from itertools import product

import pytest

from proxy import ConfigError
from proxy.core.items import Call, Turn
from proxy.testing import Reply
from tests.api.rig import LEDGER, rigged, think
from tests.continuing.writer import PAIRS, continuations, every_format, written
from tests.grammar.oracle import Oracle
from tests.harness import TIDE, WIND, call, stack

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


async def test_every_format_keeps_the_good_calls_and_can_write_the_rest(tmp_path):
    ports = ["Cork", "Cóbh", "Sligo"]
    good = [Call("a1B2c3D4e", "get_tide", json.dumps({"port": port})) for port in ports]
    broken = Call("a1B2c3D4e", "get_tide", '{"harbour": "x"}')
    async with every_format(tmp_path, **REPAIR) as proxy:
        for (name, pair), place in product(PAIRS.items(), (0, 1)):
            bad = [*good[:place], broken, *good[place + 1 :]]
            count = 1 if name == "harmony" else 3  # There, the end of a call ends the turn.
            if place >= count:
                continue
            right, wrong = (pair.write(Turn("Hm.", "So.", tuple(x[:count]))) for x in (good, bad))

            def respond(received, right=right, wrong=wrong):
                done = written(received, "Reply:")
                return Reply(right.removeprefix(done) if done else wrong, per_chunk=37)

            proxy.worker.respond = respond
            reply = await proxy.chat(tools=[TIDE], extra_body={"model": name})
            assert calls(reply) == [("get_tide", {"port": port}) for port in ports[:count]], name
            assert reply.choices[0].message.content == "So.", name
            again = proxy.worker.requests[-1]
            done, grammar = written(again, "Reply:"), Oracle(again.grammar)
            assert right.startswith(done), name
            assert done.count("Cork") == place, name
            rest = right.removeprefix(done)
            assert grammar.accepts(rest) or grammar.accepts(rest.removesuffix("<|call|>")), name
            assert not grammar.accepts(wrong.removeprefix(done)), name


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


async def test_an_mcp_tool_gets_only_the_repaired_call_in_each_api(tmp_path):
    replies = call("add", a="one", b=2), call("add", a=1, b=2), "Three."
    mcp = {"servers": {"ledger": LEDGER | {"attach": "always"}}}
    async with rigged(tmp_path, mcp=mcp, **REPAIR) as rig:
        assert (await rig.response(*replies)).output_text == "Three."
        assert (await rig.message(*replies)).content[0].text == "Three."
    _, repaired, answered = rig.worker.requests[-3:]
    assert answered.text.startswith(repaired.text + replies[1])
    assert "sum=3" in answered.text
