"""Real llama.cpp servers are killed in the middle of a reply, and a real thought is cut short."""

import asyncio
import json
from contextlib import ExitStack

import pytest

from tests.engines import suite
from tests.engines.engine import CONTEXT, DIR, SMALL, TEMPLATE, Engine, fetch, started

PORTS = (21071, 21072)
STORY = {"type": "string", "minLength": 120, "maxLength": 200}
SCHEMA = {
    "type": "object",
    "properties": {"story": STORY, "zq_rating": {"enum": ["ebb", "flood"]}},
    "required": ["story", "zq_rating"],
    "additionalProperties": False,
}
SHAPED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
}


def busy(port):
    return any(slot["is_processing"] for slot in json.loads(fetch(port, "/slots")))


@pytest.fixture
def servers():
    """Closing one of them sends SIGKILL."""
    with ExitStack() as stack:
        servers = {port: stack.enter_context(ExitStack()) for port in PORTS}
        for port, server in servers.items():
            command = [
                *(DIR / "llama/bin/llama-server", "--model", DIR / f"{SMALL.name}.gguf"),
                *("--host", "127.0.0.1", "--port", port, "--ctx-size", CONTEXT, "--parallel", 1),
            ]
            server.enter_context(started(f"llamacpp-{port}", command, lambda p=port: busy(p)))
        yield servers


def pool(template=TEMPLATE, **settings):
    workers = [f"http://127.0.0.1:{port}" for port in PORTS]
    model = {"workers": workers, "tokenizer": str(SMALL), "chat_template": str(template)}
    return Engine(model | settings, lambda: sum(map(busy, PORTS)))


async def through_a_kill(client, servers, question, **fields):
    text, finish, killed = "", None, False
    async for chunk in await suite.chat(client, question, stream=True, **fields):
        text += chunk.choices[0].delta.content or ""
        finish = chunk.choices[0].finish_reason
        if len(text) > 20 and not killed:
            (victim,) = await asyncio.to_thread(lambda: [*filter(busy, PORTS)])
            servers[victim].close()
            killed = True
    assert killed
    return text, finish


async def test_a_reply_is_the_same_after_a_kill(servers):
    async with pool().client() as client:
        whole = await suite.chat(client, suite.COUNT, max_tokens=60)
        text, _ = await through_a_kill(client, servers, suite.COUNT, max_tokens=60)
    assert text == whole.choices[0].message.content


async def test_json_goes_on_under_its_grammar_after_a_kill(servers):
    """The model is not told of the schema, so only the grammar can give the second key."""
    async with pool().client() as client:
        text, finish = await through_a_kill(
            client, servers, "Tell a story.", max_tokens=200, **SHAPED
        )
    assert (finish, list(json.loads(text))) == ("stop", ["story", "zq_rating"])


async def test_a_thought_ends_at_its_budget(servers, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(TEMPLATE.read_text() + "{{ '<think>' if add_generation_prompt }}")
    async with pool(template, reasoning_format="qwen3").client() as client:
        budget = {"thinking_token_budget": 12}
        reply = await suite.chat(
            client, "Explain at length why the sea is salty.", extra_body=budget
        )
    assert reply.choices[0].message.reasoning_content.endswith("I will answer now.")
    assert 12 < reply.usage.completion_tokens_details.reasoning_tokens < 36
    assert reply.usage.completion_tokens > reply.usage.completion_tokens_details.reasoning_tokens
