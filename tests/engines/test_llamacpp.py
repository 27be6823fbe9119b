"""llama.cpp's `/completion`, and its chat route."""

import asyncio
import json

import openai
import pytest
from openai import AsyncOpenAI

from tests import harness
from tests.engines import suite
from tests.engines.engine import CONTEXT, DIR, SMALL, TEMPLATE, Engine, fetch, need, started

PORT = 21001


def running():
    return sum(slot["is_processing"] for slot in json.loads(fetch(PORT, "/slots")))


@pytest.fixture(scope="module")
def engine():
    command = [
        *(DIR / "llama/bin/llama-server", "--model", DIR / f"{SMALL.name}.gguf"),
        *("--host", "127.0.0.1", "--port", PORT, "--ctx-size", CONTEXT, "--parallel", 1),
        *("--chat-template-file", TEMPLATE),
    ]
    model = {
        "workers": [f"http://127.0.0.1:{PORT}"],
        "tokenizer": str(SMALL),
        "chat_template": str(TEMPLATE),
    }
    with started("llamacpp", command, running):
        yield Engine(model, running)


class TestBasics(suite.Basics):
    # Asked about Tokyo alone, the 8-bit model writes "America/Tokyo".
    question = "What time is it in the Asia/Tokyo timezone?"

    async def test_a_choice_and_a_grammar(self, client):
        await suite.check_choice(client)
        assert await suite.constrained(client, "Say", grammar='root ::= "a" [0-9]') in {
            f"a{digit}" for digit in range(10)
        }


class TestChatUpstream:
    @pytest.fixture
    def engine(self, engine):
        return Engine({"workers": engine.model["workers"], "protocol": "chat"}, running)

    async def test_a_forced_call_and_a_schema(self, client):
        await suite.check_call(client)
        await suite.check_schema(client)

    async def test_an_mcp_round(self, engine):
        await suite.ask_the_time(engine, TestBasics.question)

    async def test_any_json(self, client):
        shape = {"type": "json_object"}
        reply = await suite.chat(client, "Hello", response_format=shape, max_tokens=4)
        assert reply.choices[0].message.content.lstrip().startswith("{")

    async def test_a_grammar_is_enforced_or_refused(self, client):
        async def ask(**constraint):
            reply = await suite.chat(client, "Hello", extra_body={"structured_outputs": constraint})
            return reply.choices[0].message.content

        await suite.check_choice(client)
        assert await ask(grammar='root ::= "a" [78]') in ("a7", "a8")
        for refused in {"grammar": "root ::= nowhere"}, {"regex": "[0-9]{3}"}:
            with pytest.raises(openai.BadRequestError):
                await ask(**refused)


async def test_a_router_with_room_for_one_model_serves_two(tmp_path):
    port, file, models = 21002, DIR / f"{SMALL.name}.gguf", tmp_path / "models"
    need(file)
    models.mkdir()
    for name in "one", "two":
        (models / f"{name}.gguf").symlink_to(file)
    command = [
        *(DIR / "llama/bin/llama-server", "--models-dir", models, "--models-max", 1),
        *("--host", "127.0.0.1", "--port", port, "--ctx-size", 512, "--parallel", 1),
    ]
    config = f"""
        [[models]]
        name = "default"
        workers = ["http://127.0.0.1:{port}"]
        pool.health_interval = 0.2
    """

    def loaded():
        cards = json.loads(fetch(port, "/v1/models"))["data"]
        return [card["id"] for card in cards if card["status"]["value"] != "unloaded"]

    with started("llamacpp-router", command, loaded):
        async with (
            harness.server(tmp_path, config=config) as proxy,
            AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="none") as client,
        ):
            assert sorted([model.id async for model in client.models.list()]) == ["one", "two"]
            assert loaded() == []
            for name in "one", "two", "one":
                ask = [{"role": "user", "content": "What is the capital of France?"}]
                reply = await client.chat.completions.create(
                    model=name, messages=ask, temperature=0, max_tokens=12
                )
                assert reply.model == name and "Paris" in reply.choices[0].message.content
                await asyncio.sleep(6)  # Idle connections close, and many health checks pass.
                assert loaded() == [name]
