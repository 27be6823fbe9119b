"""llama.cpp's `/completion`."""

import json

import pytest

from tests.engines import suite
from tests.engines.engine import CONTEXT, DIR, SMALL, TEMPLATE, Engine, fetch, started

PORT = 21001


def running():
    return sum(slot["is_processing"] for slot in json.loads(fetch(PORT, "/slots")))


@pytest.fixture(scope="module")
def engine():
    command = [
        *(DIR / "llama/bin/llama-server", "--model", DIR / f"{SMALL.name}.gguf"),
        *("--host", "127.0.0.1", "--port", PORT, "--ctx-size", CONTEXT, "--parallel", 1),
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
