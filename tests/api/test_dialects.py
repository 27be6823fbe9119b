"""Requests in the spellings that other servers and their clients use."""

import json

import openai
import pytest
import pytest_asyncio
from anthropic.types import ModelInfo
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Model
from openai.types.chat import ChatCompletion

from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.api.rig import CITY, assistant, kinds, rigged, shared_loop, think, user
from tests.harness import ASK, TIDE, call, clients

pytestmark = shared_loop

GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[a-z ]+"}}
PATCH = {"type": "custom", "custom": {"name": "patch", "description": "Edit.", "format": GRAMMAR}}
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Pondering."}]}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rig(tmp_path_factory):
    settings = {
        "model": {"aliases": ["other"]},
        "middleware": {"constraints": {"compile_seconds": 0}},
    }
    async with rigged(tmp_path_factory.mktemp("rig"), **settings) as rig:
        yield rig


async def chat(rig, reply, messages=ASK, **options):
    """The message, which is the same streamed and not."""
    rig.worker.queue(reply, reply)
    api, body = rig.openai.chat.completions, {"model": "m", "messages": messages} | options
    raw = await api.with_raw_response.create(**body)
    rig.warnings = raw.headers.get("x-proxy-warning", "")
    whole = ChatCompletion.model_validate(raw.http_response.json()).choices[0].message
    state = ChatCompletionStreamState()
    async for chunk in await api.create(**body, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices[0].message

    def reading(message):
        calls = [each.to_dict(warnings=False) for each in message.tool_calls or ()]
        called = [(each["type"], each.get("custom") or each["function"]["name"]) for each in calls]
        return message.content or "", message.model_extra, called

    assert reading(streamed) == reading(whole)
    return whole


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Pondering.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Pondering."}]},
        {"type": "reasoning", "text": "Pondering."},
    ],
)
async def test_a_thinking_part_is_the_messages_thought(rig, part):
    made = {"tool_calls": [{"id": "c", "function": {"name": "get_tide", "arguments": "{}"}}]}
    result = {"role": "tool", "tool_call_id": "c", "content": "12:00"}
    parts = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Wait."}]
    await chat(rig, "Noon.", [*ASK, assistant(parts) | made, result], tools=[TIDE])
    prompt = rig.prompt
    assert "Pondering." in prompt and "redacted_thinking" in rig.warnings
    plain = assistant("Wait.") | made | {"reasoning_content": "Pondering."}
    await chat(rig, "Noon.", [*ASK, plain, result], tools=[TIDE])
    assert rig.prompt == prompt


async def test_a_history_that_ends_in_a_thought_gets_no_empty_turn(rig):
    await rig.create("Noon.", input=ASK)
    prompt = rig.prompt
    cut = await rig.create(think("Pondering at length."), input=ASK, max_output_tokens=8)
    assert kinds(cut.output) == ["reasoning"]
    thinking = assistant([{"type": "thinking", "thinking": "Pondering.", "signature": ""}])
    for send in (
        lambda: rig.create("Noon.", previous_response_id=cut.id),
        lambda: rig.create("Noon.", input=[*ASK, THOUGHT, THOUGHT, assistant("")]),
        lambda: rig.message("Noon.", messages=[*ASK, thinking]),
        lambda: chat(rig, "Noon.", [*ASK, thinking]),
    ):
        await send()
        assert rig.prompt == prompt and "the thought at the end" in rig.warnings
    with pytest.raises(openai.BadRequestError, match="nothing to answer"):
        await rig.create(input=[THOUGHT])


async def test_reasoning_can_be_left_out_of_the_reply(rig):
    script, hidden = think("Hm.") + "Noon.", {"include_reasoning": False}
    for extra in hidden, hidden | {"separate_reasoning": False}:
        message = await chat(rig, script, extra_body=extra)
        assert (message.content, message.model_extra, rig.warnings) == ("Noon.", {}, "")
    response = await rig.response(script, extra_body=hidden, top_logprobs=1)
    assert (kinds(response.output), response.output_text) == (["message"], "Noon.")
    assert "".join(each.token for each in response.output[0].content[0].logprobs) == "Noon."
    assert response.usage.output_tokens_details.reasoning_tokens > 0


async def test_chat_takes_custom_tools_and_their_calls_back(rig):
    text = 'a "b"\n⚓'
    script = Reply(call("patch", input=text) + call("get_tide", port="Cork"), per_chunk=3)
    message = await chat(rig, script, tools=[PATCH, TIDE])
    custom, function = message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "patch", text)
    assert json.loads(function.function.arguments) == {"port": "Cork"}
    assert "[a-z ]+" in rig.prompt and "shown but not enforced" in rig.warnings

    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    named = {"type": "custom", "custom": {"name": "patch"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in named, allowed:
        history, again = [*ASK, message, *results], call("patch", input="c")
        reply = await chat(rig, again, history, tools=[PATCH, TIDE], tool_choice=choice)
        assert reply.tool_calls[0].custom.input == "c"
        assert json.dumps({"input": text}, ensure_ascii=False) in rig.prompt
        assert "get_tide" not in rig.worker.requests[-1].grammar.value


async def test_responses_takes_a_choice_in_chats_spelling(rig):
    flat = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
    named = {"type": "function", "function": {"name": "weather"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in allowed, named:
        script = call("weather", city="Oslo")
        response = await rig.create(
            script, input="Hi", tools=[flat, flat | {"name": "get_tide"}], tool_choice=choice
        )
        grammar = rig.worker.requests[-1].grammar.value
        assert "weather" in grammar and "get_tide" not in grammar
    assert (response.tool_choice.name, response.output[0].name) == ("weather", "weather")


async def test_responses_needs_no_model_where_there_is_one(rig, model):
    rig.worker.queue("Noon.")
    response = await rig.openai.responses.create(input="Hi")
    assert (response.model, response.output_text) == ("m", "Noon.")
    async with ScriptedWorker(model) as worker:
        models = [{"name": name, "workers": [worker.url], "tokenizer": str(model)} for name in "ab"]
        async with running_proxy({"models": models}) as url, clients(url, worker) as two:
            with pytest.raises(openai.BadRequestError, match="Name one of the models: a, b"):
                await two.client.responses.create(input="Hi")


async def test_items_of_the_vendors_own_features_are_skipped_and_keep_no_secret(rig):
    secret = {"type": "mcp", "server_label": "x", "authorization": "hunter2"}
    items = [
        {"type": "current_time_reminder", "id": "a", "current_time": "2026-01-01T00:00:00Z"},
        {"type": "reasoning_deadline", "id": "b", "deadline": "2026-01-02T00:00:00Z"},
        {"type": "program", "id": "c", "call_id": "p", "code": "1", "fingerprint": "f"},
        {"type": "program_output", "id": "d", "call_id": "p", "result": "1"},
    ]
    await rig.create("Noon.", input=[user("Hi")])
    prompt = rig.prompt
    update = {"type": "configuration_update", "tools": {"add": [secret]}}
    response = await rig.create("Noon.", input=[user("Hi"), update, *items])
    assert rig.prompt == prompt
    assert all(f"{item['type']} items were left out" in rig.warnings for item in items)
    stored = await rig.openai.responses.input_items.with_raw_response.list(response.id)
    assert "configuration_update" in stored.text and "hunter2" not in stored.text


async def test_both_vendors_sdks_list_the_models(rig):
    listing = (await rig.openai.models.with_raw_response.list()).http_response.json()
    for card in listing["data"]:
        created = ModelInfo.model_validate(card).created_at
        assert created.timestamp() == Model.model_validate(card).created
    page = await rig.anthropic.models.list()
    assert (page.has_more, page.first_id, page.last_id) == (False, "m", "other")
    assert [card.display_name async for card in rig.anthropic.models.list()] == ["m", "other"]
    assert (await rig.anthropic.models.retrieve("other")).lifecycle == "active"
