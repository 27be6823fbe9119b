"""Every API and the MCP loop over a chat upstream with Ollama's habits."""

from contextlib import asynccontextmanager

import openai
import pytest

from proxy.testing import running_proxy
from tests.api.rig import LEDGER, Rig, user
from tests.backends.test_chat import DONE, PARAMETERS, call, delta
from tests.backends.test_chat import upstream as upstream

USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 3}}


def calling(name, arguments):
    """Ollama sends a call whole, beside empty content, and has said `stop` after it."""
    made = call(0, name, arguments, "call_1")
    made["choices"][0]["delta"] |= {"role": "assistant", "content": ""}
    return [delta(content="", reasoning="Hm."), made, delta("stop", content=""), USAGE, DONE]


def saying(text):
    return [delta(role="assistant", content=text), delta("stop", content=""), USAGE, DONE]


@asynccontextmanager
async def rigged(upstream, **tables):
    async with running_proxy(
        {"models": [{"name": "m", "workers": [upstream.url]}]} | tables
    ) as url:
        rig = Rig(None, url)
        async with rig.openai, rig.anthropic:
            yield rig


async def test_the_mcp_loop_runs_on_every_api(upstream):
    async def chat(rig):
        reply = await rig.openai.chat.completions.create(model="m", messages=[user("2+3?")])
        return reply.choices[0].message.content, reply.usage.completion_tokens

    async def responses(rig):
        async with rig.openai.responses.stream(model="m", input="2+3?") as stream:
            reply = await stream.get_final_response()
        return reply.output_text, reply.usage.output_tokens

    async def messages(rig):
        body = {"model": "m", "max_tokens": 99, "messages": [user("2+3?")]}
        async with rig.anthropic.messages.stream(**body) as stream:
            return (
                await stream.get_final_text(),
                stream.current_message_snapshot.usage.output_tokens,
            )

    async with rigged(upstream, mcp={"servers": {"ledger": LEDGER}}) as rig:
        for api in chat, responses, messages:
            upstream.replies += [calling("add", '{"a":2,"b":3}'), saying("Five.")]
            assert await api(rig) == ("Five.", 6)
            first, second = upstream.bodies[-2:]
            assert "add" in [tool["function"]["name"] for tool in first["tools"]]
            asked, turn, result = second["messages"]
            [made] = turn["tool_calls"]
            assert (asked, turn["reasoning_content"]) == (user("2+3?"), "Hm.")
            assert made["function"] == {"name": "add", "arguments": '{"a":2,"b":3}'}
            assert result == {"role": "tool", "tool_call_id": made["id"], "content": "sum=5"}


async def test_a_clients_call_goes_out_and_comes_back_on_responses(upstream):
    upstream.replies += [calling("f", '{"a":1}'), saying("Done.")]
    body = {"model": "m", "tools": [{"type": "function", "name": "f", "parameters": PARAMETERS}]}
    async with rigged(upstream) as rig:
        first = await rig.openai.responses.create(input="Hi", **body)
        thought, made = first.output
        assert (thought.type, made.name, made.arguments) == ("reasoning", "f", '{"a":1}')
        result = {"type": "function_call_output", "call_id": made.call_id, "output": "2"}
        second = await rig.openai.responses.create(
            input=[result], previous_response_id=first.id, **body
        )
    assert second.output_text == "Done."
    assert [one["role"] for one in upstream.bodies[1]["messages"]] == ["user", "assistant", "tool"]


async def test_a_clients_call_goes_out_and_comes_back_on_messages(upstream):
    upstream.replies += [calling("f", '{"a":1}'), saying("Done.")]
    body = {"model": "m", "max_tokens": 99, "tools": [{"name": "f", "input_schema": PARAMETERS}]}
    async with rigged(upstream) as rig:
        async with rig.anthropic.messages.stream(messages=[user("Hi")], **body) as stream:
            first = await stream.get_final_message()
        made = first.content[-1]
        assert (first.stop_reason, made.input, first.usage.input_tokens) == (
            "tool_use",
            {"a": 1},
            10,
        )
        result = {"type": "tool_result", "tool_use_id": made.id, "content": "2"}
        history = [user("Hi"), {"role": "assistant", "content": first.content}, user([result])]
        second = await rig.anthropic.messages.create(messages=history, **body)
    assert second.content[0].text == "Done."
    assert [one["role"] for one in upstream.bodies[1]["messages"]] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(
    "asked",
    [
        {"tool_choice": "required", "tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
    ],
)
async def test_an_upstream_that_ignores_a_constraint_is_caught(upstream, asked):
    upstream.replies.append(saying("Plain words."))
    async with rigged(upstream) as rig:
        with pytest.raises(openai.APIStatusError) as caught:
            await rig.openai.chat.completions.create(model="m", messages=[user("Hi")], **asked)
    assert (caught.value.status_code, caught.value.code) == (502, "constraint_violated")
