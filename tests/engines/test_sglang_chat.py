"""SGLang as a chat upstream."""

import pytest

from tests.engines import sglang, suite
from tests.engines.engine import SMALL, TEMPLATE, Engine


@pytest.fixture(scope="module")
def engine():
    with sglang.serving(SMALL, "--chat-template", TEMPLATE, "--tool-call-parser=qwen"):
        yield Engine({"workers": [sglang.HTTP], "protocol": "chat"}, sglang.running)


async def test_constraints_of_every_kind(client):
    await suite.check_chat_constraints(client)
    await suite.check_schema(client)


async def test_a_forced_call(client):
    await suite.check_call(client)
