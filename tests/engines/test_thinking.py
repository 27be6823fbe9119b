"""A real thought, then a real call, in SmolLM3's own template."""

import json
import os

import pytest

from tests.engines import suite
from tests.engines.engine import LARGE, embedded


@pytest.fixture(scope="module")
def engine():
    if not os.environ.get("ENGINES_LARGE"):
        pytest.skip("SmolLM3-3B needs 13 GB of memory; set ENGINES_LARGE=1 to run it")
    with embedded(LARGE, 21041) as engine:
        yield engine


async def test_a_forced_call_follows_a_free_thought(client):
    """Unforced, this model may think, and then make up the weather."""
    messages = [
        {"role": "system", "content": "Think in two short sentences at most, then call the tool."},
        {"role": "user", "content": "Call get_weather for Paris."},
    ]
    async with client.chat.completions.stream(
        model="demo",
        messages=messages,
        tools=[suite.WEATHER],
        tool_choice="required",
        parallel_tool_calls=False,
        temperature=0,
        max_tokens=600,
        stream_options={"include_usage": True},
    ) as stream:
        reply = await stream.get_final_completion()
    (choice,) = reply.choices
    print(choice.message)
    assert "Paris" in choice.message.reasoning_content
    assert "think>" not in choice.message.reasoning_content + (choice.message.content or "")
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    assert choice.finish_reason == "tool_calls"
    usage = reply.usage
    assert 0 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens
