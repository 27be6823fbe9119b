"""What is particular to Ollama. Its main job is in test_main_job.py."""

import json

import openai
import pytest

from tests.engines import ollama, suite
from tests.engines.engine import CONTEXT, Engine
from tests.harness import ASK


@pytest.fixture(scope="module")
def engine():
    with ollama.serving():
        yield Engine({"name": "default", "workers": [ollama.URL]}, ollama.running)


async def test_each_model_answers_to_its_own_name(client):
    names = {model.id async for model in client.models.list()}
    assert names == {"demo:latest", "ann/thinker:v2", "hasty:latest"}
    assert (await client.models.retrieve("demo")).id == "demo"
    counts = []
    for name in "demo", "demo:latest", "ann/thinker:v2":
        reply = await client.chat.completions.create(model=name, messages=ASK, max_tokens=1)
        counts.append(reply.usage.prompt_tokens)
    assert counts[0] == counts[1] < counts[2]  # The thinker's prompt opens a thought.
    with pytest.raises(openai.NotFoundError, match="demo:latest"):
        await client.chat.completions.create(model="default", messages=ASK)


@pytest.mark.parametrize("rest", [[], [{"role": "assistant", "content": "Yes."}, *ASK]])
async def test_neither_a_long_message_nor_a_long_history_is_cut(client, rest):
    messages = [{"role": "user", "content": "word " * CONTEXT}, *rest]
    with pytest.raises(openai.BadRequestError) as caught:
        await client.chat.completions.create(model="demo", messages=messages)
    assert caught.value.code == "context_length_exceeded"


async def test_a_reply_ends_where_the_context_does(client):
    small = {"extra_body": {"options": {"num_ctx": 64}}, "max_tokens": 200}
    reply = await suite.chat(client, suite.COUNT, **ollama.ENDLESS, **small)
    assert reply.choices[0].finish_reason == "length"
    assert reply.usage.completion_tokens < 64


async def test_a_model_that_cannot_think_answers_with_a_warning(client):
    reply = await client.chat.completions.with_raw_response.create(
        model="demo", messages=ASK, max_tokens=1, reasoning_effort="xhigh"
    )
    assert "reasoning effort 'xhigh'" in reply.headers["x-proxy-warning"]


async def test_a_thought_comes_before_a_forced_call(client):
    """SmolLM2 was not trained to think, but copies past thoughts, if they reach its prompt."""
    messages = []
    for city in "Rome", "Oslo":
        thought = f"They ask about {city}, so I will look up {city}."
        messages += [
            {"role": "user", "content": f"What is the weather in {city}?"},
            {"role": "assistant", "reasoning_content": thought, "content": "It is sunny."},
        ]
    reply = await client.chat.completions.create(
        model="ann/thinker:v2",
        messages=[*messages, {"role": "user", "content": "What is the weather in Paris?"}],
        tools=[suite.WEATHER],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
        temperature=0,
        max_tokens=80,
    )
    message = reply.choices[0].message
    assert "look up Paris" in message.reasoning_content, message
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [
        {"city": "Paris"}
    ]


async def test_a_schema_binds_a_model_that_could_think_and_does_not(client):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": suite.CITY}}
    reply = await client.chat.completions.create(
        model="hasty", messages=ASK, response_format=shape, temperature=0, max_tokens=60
    )
    assert json.loads(reply.choices[0].message.content).keys() == {"city", "sunny"}


async def test_a_completion_is_not_templated(client):
    reply = await client.completions.create(model="demo", prompt="1 2 3", max_tokens=1)
    assert reply.usage.prompt_tokens == 5
