import re
from operator import attrgetter

import anthropic
import pytest
import pytest_asyncio
from anthropic.types import ErrorResponse
from pydantic import BaseModel

from proxy.testing import Reply
from tests.api.rig import CITY, assistant, kinds, rigged, shared_loop, think, user
from tests.harness import call

pytestmark = shared_loop

WEATHER = {"name": "weather", "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("rig"), server={"api_keys": ["alice"]}) as rig:
        yield rig


def text(words):
    return {"type": "text", "text": words}


async def test_thinking_text_and_calls_go_out_and_come_back(rig):
    script = think("Hm.") + "100% sure." + call("weather", city="Oslo") + "\n" + call("clock")
    first = await rig.message(script, tools=[WEATHER, CLOCK])
    thought, said, weather, clock = first.content
    assert (thought.thinking, said.text) == ("Hm.", "100% sure.")
    assert (weather.input, clock.input, first.stop_reason) == ({"city": "Oslo"}, {}, "tool_use")
    results = [
        text("Hurry."),
        {"type": "tool_result", "tool_use_id": clock.id, "content": [text("noon")]},
        {"type": "tool_result", "tool_use_id": weather.id, "content": "rain"},
    ]
    history = [user("Hi"), assistant(first.content), user(results)]
    second = await rig.message("Wet.", messages=history, tools=[WEATHER, CLOCK])
    assert second.stop_reason == "end_turn"
    assert script in rig.prompt
    assert rig.prompt.index("rain") < rig.prompt.index("noon") < rig.prompt.index("Hurry.")


async def test_usage_sets_cached_tokens_apart_and_agrees_with_counting(rig):
    body = {"messages": [user("Hi")], "system": "Be brief.", "tools": [WEATHER]}
    usage = (await rig.message("Ok.", **body)).usage
    seen = rig.worker.requests[-1]
    assert usage.cache_read_input_tokens == seen.cached_tokens > 0
    assert usage.input_tokens == len(seen.ids) - seen.cached_tokens
    assert rig.events[0]["type"] == "message_start" and usage.output_tokens == 4
    counted = await rig.anthropic.messages.count_tokens(model="m", **body)
    assert counted.input_tokens == len(seen.ids)


async def test_an_omitted_thought_is_hidden_but_comes_back(rig):
    first = await rig.message(
        think("Zoë?") + "Yes.", thinking={"type": "adaptive", "display": "omitted"}
    )
    assert first.content[0].thinking == ""
    await rig.message("Ok.", messages=[user("Hi"), assistant(first.content), user("So?")])
    assert think("Zoë?") in rig.prompt


async def test_thinking_can_be_disabled(rig):
    await rig.message("Ok.", thinking={"type": "disabled"})
    assert rig.prompt.rstrip().endswith("</think>")


async def test_stop_reasons(rig):
    stopped = await rig.message("One. END Two.", stop_sequences=["END"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "END")
    assert stopped.content[0].text.strip() == "One."
    cut = await rig.message("One two", max_tokens=3)
    assert (cut.stop_reason, cut.content[0].text) == ("max_tokens", "One")


async def test_a_last_assistant_message_is_continued(rig):
    message = await rig.message(" is blue.", messages=[user("Sky?"), assistant([text("The sky")])])
    assert rig.prompt.endswith("The sky")
    assert message.content[0].text == " is blue."


async def test_a_cut_call_is_never_given_as_whole(rig):
    script = "Wait.\n" + call("weather", city="Oslo")
    length = len(rig.worker.encode(script.split("lo")[0]))
    message = await rig.message(script, tools=[WEATHER], max_tokens=length, beta=True)
    assert (kinds(message.content), message.stop_reason) == (["text"], "max_tokens")
    assert message.incomplete_content[0].partial_json == '{"city": "Os'


@pytest.mark.parametrize("api", ["messages", "beta.messages"])
@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '{"city": "A",, }', '{"city": "\\q"}'])
async def test_a_broken_call_ends_the_message_and_not_the_stream(rig, api, arguments):
    broken = f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>\n'
    rig.worker.queue(*[broken + call("clock")] * 2)
    body = {"model": "m", "max_tokens": 999, "messages": [user("Hi")], "tools": [WEATHER, CLOCK]}
    messages = attrgetter(api)(rig.anthropic)
    whole = (await messages.create(**body)).to_dict()
    async with messages.stream(**body) as stream:
        (stop,) = [event async for event in stream if event.type == "content_block_stop"]
        streamed = await stream.get_final_message()
    assert whole["stop_reason"] == streamed.stop_reason == "schema_enforcement_failed"
    assert (whole["content"], whole["incomplete_content"][0]["partial_json"]) == ([], arguments)
    assert stop.index == 0


async def test_long_arguments_arrive_whole_and_as_they_are_written(rig):
    city = 'Å "😀"\n' * 20
    message = await rig.message(call("weather", city=city, n=-1.5e3, ok=True), tools=[WEATHER])
    assert message.content[0].input == {"city": city, "n": -1500, "ok": True}
    assert sum(event["type"] == "content_block_delta" for event in rig.events) > 50


@pytest.mark.parametrize(
    ("choice", "offered"),
    [({"type": "any"}, 2), ({"type": "tool", "name": "clock"}, 1), ({"type": "none"}, 0)],
)
async def test_tool_choice(rig, choice, offered):
    message = await rig.message(call("clock"), tools=[WEATHER, CLOCK], tool_choice=choice)
    assert ('"weather"' in rig.prompt) + ('"clock"' in rig.prompt) == offered
    assert message.stop_reason == ("tool_use" if offered else "end_turn")


async def test_parallel_calls_can_be_disabled(rig):
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    message = await rig.message(
        call("clock") + "\n" + call("clock"), tools=[CLOCK], tool_choice=choice
    )
    assert kinds(message.content).count("tool_use") == 1


async def test_structured_output(rig):
    class Place(BaseModel):
        city: str

    rig.worker.queue('{"city": "Oslo"}')
    message = await rig.anthropic.messages.parse(
        model="m", max_tokens=99, messages=[user("Where?")], output_format=Place
    )
    assert message.parsed_output == Place(city="Oslo")
    assert '"city"' in rig.worker.requests[-1].grammar.value


async def test_what_claude_code_sends(rig):
    prompts = []
    for nonce in "a1", "b2":
        cached = {"cache_control": {"type": "ephemeral"}}
        await rig.message(
            "Ok.",
            beta=True,
            max_tokens=32000,
            system=[text(f"x-anthropic-billing-header: cch={nonce};"), text("You code.") | cached],
            messages=[user([text("Hi") | cached]), {"role": "system", "content": "It is Friday."}],
            tools=[
                WEATHER | {"defer_loading": True},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
            thinking={"type": "adaptive", "display": "omitted"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": nonce},
        )
        prompts.append(rig.prompt)
    assert prompts[0] == prompts[1]
    assert prompts[0].startswith("<|im_start|>system\nYou code.") and "It is Friday." in prompts[0]
    assert rig.sampling.max_tokens <= 8192 - len(rig.worker.requests[-1].ids)
    assert "web_search_20250305" in rig.warnings and "metadata" not in rig.warnings


async def test_text_documents_and_search_results_are_read(rig):
    source = {"type": "text", "media_type": "text/plain", "data": "Body."}
    found = {"type": "search_result", "title": "Hit", "source": "wiki", "content": [text("Found.")]}
    await rig.message(
        "Ok.", messages=[user([{"type": "document", "title": "Doc", "source": source}, found])]
    )
    assert "Doc\nBody.\nHit (wiki)\nFound." in rig.prompt


async def test_an_overlong_prompt_is_worded_for_compaction(rig):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await rig.anthropic.messages.create(model="m", max_tokens=9, messages=[user("x" * 9000)])
    message = refusal.value.body["error"]["message"]
    assert re.fullmatch(r"prompt is too long: 90\d\d tokens > 8192 maximum", message)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text"),
        ({"messages": [user([{"type": "tool_use"}])]}, "messages[0].content[0].type"),
        ({"messages": [user([{"type": "tool_result", "tool_use_id": "t1"}])]}, "'t1'"),
        (
            {"messages": [user([{"type": "image", "source": {"type": "base64", "data": "AA=="}}])]},
            "text only",
        ),
        ({"tools": [{"name": "x"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "tool", "name": "web_search"},
            },
            "hosted_tools",
        ),
    ],
)
async def test_a_refusal_names_its_cause(rig, body, named):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await rig.anthropic.messages.create(
            model="m", max_tokens=9, messages=[user("Hi")], extra_body=body
        )
    error = ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error" and named in error.message


async def test_other_errors_have_anthropics_shape(rig):
    body = {"max_tokens": 9, "messages": [user("Hi")]}
    rig.worker.queue(Reply("One two", break_at="One"))
    for key, model, kind in (
        ("mallory", "m", "authentication_error"),
        ("alice", "other", "not_found_error"),
        ("alice", "m", "api_error"),
    ):
        with pytest.raises(anthropic.APIStatusError) as failure:
            async with rig.anthropic.with_options(api_key=key).messages.stream(
                model=model, **body
            ) as stream:
                await stream.until_done()
        assert ErrorResponse.model_validate(failure.value.body).error.type == kind
