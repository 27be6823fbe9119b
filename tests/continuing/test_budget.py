"""A thought ends at its budget, and the answer follows."""

import openai
import pytest

from proxy.testing import Reply, write_model
from tests.api.rig import think
from tests.continuing.writer import (
    continuations,
    stack,
    written,
)
from tests.grammar.oracle import Oracle
from tests.harness import ASK, TIDE, call

CLOSING = " Enough."
SETTINGS = {"thinking": {"closing": CLOSING}}
ENDLESS = "<think>\n" + "x" * 500


def budget(tokens):
    return {"extra_body": {"thinking_token_budget": tokens}}


def thought(completion):
    return completion.choices[0].message.reasoning_content


@pytest.mark.parametrize("per_chunk", [1, 7, 1000])
async def test_the_thought_is_closed_at_the_very_token(model, per_chunk):
    replies = Reply(ENDLESS, per_chunk=per_chunk), "\n\nNoon."
    async with stack(model, *replies, *replies, model_settings=SETTINGS) as proxy:
        before = await continuations(proxy, "thinking_budget")
        whole = await proxy.chat(**budget(10))
        streamed = await proxy.streamed(stream_options={"include_usage": True}, **budget(10))
        assert await continuations(proxy, "thinking_budget") == before + 2
    output = "<think>\n" + "x" * 8 + CLOSING + "</think>"
    assert written(proxy.worker.requests[1]).rstrip() == output
    for reply in whole, streamed:
        assert (thought(reply), reply.choices[0].message.content) == ("x" * 8 + CLOSING, "Noon.")
        reasoning = reply.usage.completion_tokens_details.reasoning_tokens
        assert reasoning == len(proxy.worker.encode(output))
        assert reply.usage.prompt_tokens == len(proxy.worker.requests[0].ids)


@pytest.mark.parametrize("output", [think("Short.") + "y" * 50, "y" * 50])
async def test_a_thought_within_its_budget_costs_nothing(model, output):
    async with stack(model, output) as proxy:
        reply = await proxy.chat(**budget(20))
    assert (reply.choices[0].message.content, len(proxy.worker.requests)) == ("y" * 50, 1)


@pytest.mark.parametrize("tokens", range(7))
async def test_no_character_is_torn(model, tokens):
    async with stack(model, "<think>" + "🌊" * 9, "Noon.", model_settings=SETTINGS) as proxy:
        reply = await proxy.chat(**budget(tokens))
    assert thought(reply) == ("🌊" * -(-max(tokens - 1, 0) // 4) + CLOSING).strip()


async def test_the_answer_is_under_the_requests_grammar(model):
    async with stack(model, ENDLESS, call("get_tide", port="Cork")) as proxy:
        reply = await proxy.chat(tools=[TIDE], tool_choice="required", **budget(10))
    assert reply.choices[0].finish_reason == "tool_calls"
    grammar = Oracle(proxy.worker.requests[1].grammar)
    assert grammar.accepts(call("get_tide", port="Cork"))
    assert not grammar.accepts("Noon.")
    assert not grammar.accepts(think("More.") + call("get_tide", port="Cork"))


async def test_an_end_marker_of_several_tokens_is_not_torn(tmp_path):
    model = write_model(tmp_path)
    vocabulary = model / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("</think>", "<unused>"))
    async with stack(model, model_settings=SETTINGS | {"reasoning_format": "qwen3"}) as proxy:
        proxy.worker.respond = lambda got: "Noon." if written(got) else "<think>x</think>Noon."
        assert {thought(await proxy.chat(**budget(n))) for n in range(3, 11)} == {"x"}
        proxy.worker.queue("<think>" + "<" * 99)
        assert thought(await proxy.chat(**budget(3))) == "<" * 10 + CLOSING


async def test_a_grammar_that_spells_the_thought_outranks_the_budget(model):
    output = "<think>" + "x" * 30 + "</think>ebb"
    async with stack(model, respond=lambda _: output) as proxy:
        for shape in {"grammar": 'root ::= "<think>" "x"* "</think>ebb"'}, {"regex": output}:
            raw = await proxy.client.chat.completions.with_raw_response.create(
                model="m",
                messages=ASK,
                extra_body={"thinking_token_budget": 5, "structured_outputs": shape},
            )
            assert raw.parse().choices[0].message.content == "ebb"
            assert "the thinking budget was not held" in raw.headers["x-proxy-warning"]


async def test_an_engine_that_waits_out_the_thought_gets_a_grammar_for_the_answer(model):
    good = call("get_tide", port="Cork")
    replies = Reply(ENDLESS, break_at=5), "x" * 99, good
    async with stack(model, *replies, model_settings={"grammar_start": "after_reasoning"}) as proxy:
        reply = await proxy.chat(tools=[TIDE], tool_choice="required", **budget(10))
    assert reply.choices[0].finish_reason == "tool_calls"
    (grammar,) = {each.grammar for each in proxy.worker.requests}
    assert Oracle(grammar).accepts("\n\n" + good)


async def test_the_request_then_its_effort_then_the_default_sets_the_budget(model):
    thinking = {"closing": CLOSING, "budget": 12, "efforts": {"low": 5}}
    async with stack(model, model_settings={"thinking": thinking}) as proxy:
        for options, tokens in [
            ({}, 12),
            ({"reasoning_effort": "high"}, 12),
            ({"reasoning_effort": "low"}, 5),
            ({"reasoning_effort": "low", **budget(30)}, 30),
        ]:
            proxy.worker.queue(ENDLESS, "Noon.")
            assert thought(await proxy.chat(**options)).count("x") == tokens - 2


async def test_room_is_kept_for_the_answer(model):
    thinking = {"closing": CLOSING, "answer_tokens": 10}
    async with stack(model, ENDLESS, "Noon.", model_settings={"thinking": thinking}) as proxy:
        (choice,) = (await proxy.chat(max_tokens=60)).choices
    assert (choice.message.content, choice.finish_reason) == ("Noon.", "stop")
    assert proxy.worker.requests[1].sampling.max_tokens == 10


async def test_a_small_max_tokens_still_leaves_room_to_think(model):
    thinking = {"closing": CLOSING, "answer_tokens": 1000}
    async with stack(model, ENDLESS, "Noon.", model_settings={"thinking": thinking}) as proxy:
        reply = await proxy.chat(max_tokens=60)
    assert (thought(reply).count("x"), reply.choices[0].message.content) == (28, "Noon.")


async def test_max_tokens_covers_the_closing_phrase(model):
    async with stack(model, ENDLESS) as proxy:
        reply = await proxy.chat(max_tokens=15, **budget(10))
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 15)


async def test_a_model_that_thinks_again_is_stopped_again(model):
    async with stack(model, ENDLESS, ENDLESS, "Noon.", model_settings=SETTINGS) as proxy:
        reply = await proxy.chat(**budget(10))
    assert thought(reply).count("x") < 8 + 16
    assert reply.choices[0].message.content == "Noon."


async def test_logprobs_spell_the_closing_phrase_too(model):
    async with stack(model, ENDLESS, "Noon.", model_settings=SETTINGS) as proxy:
        (choice,) = (await proxy.chat(logprobs=True, **budget(4))).choices
    spelled = "".join(each.token for each in choice.logprobs.content)
    assert spelled == written(proxy.worker.requests[1]) + "Noon."


async def test_a_budget_that_is_no_count_is_refused(model):
    async with stack(model) as proxy:
        for wrong in (-2, "many", 1.5):
            with pytest.raises(openai.BadRequestError, match="thinking_token_budget"):
                await proxy.chat(**budget(wrong))
