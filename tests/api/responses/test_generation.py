import json

import openai
import pytest
import pytest_asyncio
from pydantic import BaseModel

from proxy.testing import Reply
from tests.api.rig import (
    CITY,
    assistant,
    check_response_events,
    kinds,
    rigged,
    shared_loop,
    think,
    user,
)
from tests.harness import call

pytestmark = shared_loop

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
CLOCK = {"type": "function", "name": "clock", "parameters": None, "strict": False}
PATCH = {"type": "custom", "name": "patch", "description": "Apply a patch."}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    async with rigged(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


async def test_reasoning_text_and_calls_come_in_the_full_event_order(rig):
    script = think("Hm.") + 'Looking: 100% "é".\n' + call("weather", city="Oslo")
    response = await rig.response(script, tools=[WEATHER])
    reasoning, _, function = response.output
    assert reasoning.content[0].text == "Hm."
    assert response.output_text.strip() == 'Looking: 100% "é".'
    assert (function.name, json.loads(function.arguments)) == ("weather", {"city": "Oslo"})
    assert function.id.startswith("fc_") and function.call_id != function.id
    names = [event["type"].removeprefix("response.") for event in rig.events]
    assert [name for name, after in zip(names, [*names[1:], ""], strict=True) if name != after] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta"),
        *("function_call_arguments.done", "output_item.done", "completed"),
    ]
    seen, usage = rig.worker.requests[-1], response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(seen.ids), len(seen.output))
    assert usage.input_tokens_details.cached_tokens == seen.cached_tokens > 0
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens


async def test_an_empty_reply_has_no_items(rig):
    response = await rig.response("")
    assert (response.status, response.output) == ("completed", [])


async def test_a_cut_message_is_incomplete(rig):
    response = await rig.response("One two three", max_output_tokens=7)
    assert rig.events[-1]["type"] == "response.incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.output_text, response.output[0].status) == ("One two", "incomplete")


async def test_a_cut_call_has_only_what_the_model_wrote(rig):
    cut = call("weather", city="Oslo").split("lo")[0]
    response = await rig.response(
        Reply(cut + "lo"), tools=[WEATHER], max_output_tokens=len(rig.worker.encode(cut))
    )
    (function,) = response.output
    assert (function.arguments, function.status) == ('{"city": "Os', "incomplete")
    assert response.status == "incomplete"


async def test_a_broken_stream_fails_and_closes_its_items(rig):
    rig.worker.queue(*[Reply("One two", break_at="One"), Reply(refuse=400)] * 2)
    with pytest.raises(openai.APIError):
        await rig.stream(input="Hi")
    create = rig.openai.responses.with_streaming_response.create
    async with create(model="m", input="Hi", stream=True) as raw:
        events = [json.loads(line[5:]) async for line in raw.iter_lines() if line[6:7] == "{"]
    check_response_events(events)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    stored = await rig.openai.responses.retrieve(events[-1]["response"]["id"])
    assert (stored.status, stored.output[0].status) == ("failed", "incomplete")


async def test_history_reaches_the_prompt_with_results_in_the_order_of_calls(rig):
    calls = call("weather", city="Oslo") + "\n" + call("clock")
    first = await rig.response(think("Both.") + calls, tools=[WEATHER, CLOCK])
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": output}
        for item, output in zip(
            first.output[1:], ["rain", [{"type": "input_text", "text": "noon"}]], strict=True
        )
    ]
    history = [user("Hi"), *first.output, *reversed(results)]
    await rig.create("Wet.", input=history, tools=[WEATHER, CLOCK], instructions="Be brief.")
    assert rig.prompt.startswith("<|im_start|>system\nBe brief.")
    assert think("Both.") + calls in rig.prompt
    assert rig.prompt.index("rain") < rig.prompt.index("noon")


async def test_a_thought_comes_back_from_its_opaque_form(rig):
    first = await rig.response(think("Zoë?") + "Yes.", include=["reasoning.encrypted_content"])
    packed = first.output[0].encrypted_content
    for opaque, restored in (packed, True), ("gAAAAforeign", False), (packed[:-2], False):
        reasoning = {"type": "reasoning", "summary": [], "encrypted_content": opaque}
        await rig.create(
            "Ok.", input=[user("Elsewhere"), reasoning, assistant("Yes."), user("So?")]
        )
        assert ("Zoë?" in rig.prompt) is restored


async def test_sampling_and_effort_reach_the_worker(rig):
    await rig.create(
        "Ok.",
        input="Hi",
        temperature=0.5,
        top_p=0.25,
        max_output_tokens=50,
        reasoning={"effort": "none"},
        extra_body={"top_k": 3},
    )
    sampling = rig.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.max_tokens) == (
        0.5,
        0.25,
        3,
        50,
    )
    assert rig.prompt.rstrip().endswith("</think>")


async def test_logprobs_are_those_of_the_message(rig):
    response = await rig.response(think("Hm.") + "Yes", top_logprobs=2)
    logprobs = response.output[1].content[0].logprobs
    assert "".join(each.token for each in logprobs) == "Yes"
    assert [len(each.top_logprobs) for each in logprobs] == [2, 2, 2]


async def test_text_format_constrains_and_parses(rig):
    class Place(BaseModel):
        city: str

    rig.worker.queue('{"city": "Oslo"}')
    response = await rig.openai.responses.parse(model="m", input="Where?", text_format=Place)
    assert response.output_parsed == Place(city="Oslo")
    assert '"city"' in rig.worker.requests[-1].grammar.value
    response = await rig.response("{}", text={"format": {"type": "json_object"}})
    assert response.text.format.type == "json_object"
    assert rig.worker.requests[-1].grammar is not None


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "clock"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "clock"}],
        },
    ],
)
async def test_tool_choice_narrows_and_forces(rig, choice):
    response = await rig.response(call("clock"), tools=[WEATHER, CLOCK], tool_choice=choice)
    assert kinds(response.output) == ["function_call"]
    assert "weather" not in rig.prompt
    assert "clock" in rig.worker.requests[-1].grammar.value


async def test_a_custom_tool_takes_raw_text_and_replays(rig):
    text = '*** Begin\n+print("é\\n 😀")\n*** End'
    first = await rig.response(call("patch", input=text), tools=[PATCH])
    (item,) = first.output
    assert (item.type, item.input) == ("custom_tool_call", text)
    assert sum(e["type"] == "response.custom_tool_call_input.delta" for e in rig.events) > 5
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "applied"}
    await rig.create("Done.", input=[result], previous_response_id=first.id, tools=[PATCH])
    assert json.dumps(text) in rig.prompt
    assert "applied" in rig.prompt


async def test_a_custom_tools_grammar_is_shown_with_a_warning(rig):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK"}}
    await rig.response("Ok.", tools=[tool])
    assert "start: HUNK" in rig.prompt
    assert "not enforced" in rig.warnings


async def test_namespaced_tools_are_qualified_only_where_they_clash(rig):
    space = {"type": "namespace", "name": "sky", "description": "Above.", "tools": [WEATHER, CLOCK]}
    script = "\n".join([call("sky__weather", city="A"), call("weather", city="B"), call("clock")])
    first = await rig.response(script, tools=[space, WEATHER])
    assert [(item.namespace, item.name) for item in first.output] == [
        ("sky", "weather"),
        (None, "weather"),
        ("sky", "clock"),
    ]
    assert rig.prompt.count("Above.") == 1
    await rig.create("Ok.", input="Well?", previous_response_id=first.id, tools=[space, WEATHER])
    assert script in rig.prompt


async def test_input_may_add_tools(rig):
    added = {"type": "additional_tools", "role": "developer", "tools": [CLOCK]}
    response = await rig.response(call("clock"), input=[added, user("Time?")])
    assert kinds(response.output) == ["function_call"]
    assert '"clock"' in rig.prompt


async def test_what_is_not_honoured_is_named_and_hints_pass(rig):
    hints = {"prompt_cache_key": "k", "user": "u", "metadata": {"a": "b"}, "background": False}
    response = await rig.response("Ok.", reasoning={"summary": "auto"}, **hints)
    assert (rig.warnings, response.metadata) == ("", {"a": "b"})
    search = {"type": "web_search_call", "id": "ws_1", "status": "completed"}
    await rig.response(
        "Ok.",
        input=[search, user("Hi")],
        tools=[{"type": "web_search"}, CLOCK],
        extra_body={"novelty": 1},
    )
    for name in "web_search is", "web_search_call", "novelty":
        assert name in rig.warnings
    assert "web_search" not in rig.prompt


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"background": True}, "background"),
        ({"conversation": 1}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"n": 2}, "n"),
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": "x" * 9000}, "input"),
        ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
        ({"input": [{"type": ["x"]}]}, "input[0].type"),
        ({"input": [{}]}, "input[0].id"),
        ({"input": [user([{"type": "input_text"}])]}, "input[0].content[0].text"),
        (
            {"input": [user([{"type": "input_image", "file_id": "f"}])]},
            "input[0].content[0].image_url",
        ),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"input": "x" * 8100, "max_output_tokens": 9000}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema"),
        ({"tools": [CLOCK, CLOCK]}, "tools[1]"),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "tools[0].name"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
    ],
)
async def test_a_refusal_names_the_field(rig, body, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await rig.stream(input="Hi", extra_body=body)
    assert refusal.value.param == param


async def test_input_tokens_are_counted_without_generating(rig):
    response = await rig.create("Ok.", input="Hi", tools=[WEATHER])
    counted = await rig.openai.responses.input_tokens.count(model="m", input="Hi", tools=[WEATHER])
    assert counted.input_tokens == response.usage.input_tokens
