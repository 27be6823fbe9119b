"""vLLM's HTTP server: with token ids, and as a chat upstream that renders and parses by itself."""

import pytest

from tests.engines import suite
from tests.engines.engine import (
    DIR,
    SMALL,
    TEMPLATE,
    VLLM_ENGINE,
    VLLM_ENV,
    VLLM_SERVING,
    Engine,
    running_by_metrics,
    started,
)

PORT = 21010
WORKERS = [f"http://127.0.0.1:{PORT}"]


def running():
    return running_by_metrics(PORT)


@pytest.fixture(scope="module")
def engine():
    command = [
        *(DIR / "vllm/bin/vllm", "serve", SMALL, f"--port={PORT}", *VLLM_SERVING, *VLLM_ENGINE),
        *("--distributed-executor-backend=uni", "--enable-prompt-tokens-details"),
        # Only the chat upstream uses these.
        *("--chat-template", TEMPLATE, "--enable-auto-tool-choice", "--tool-call-parser=hermes"),
    ]
    with started("vllm-http", command, running, **VLLM_ENV):
        yield Engine({"workers": WORKERS, "chat_template": str(TEMPLATE)}, running)


class TestConstraints(suite.Tags):
    first_order = -1


class TestBasics(suite.Basics):
    pass


class TestChatUpstream(suite.Basics):
    @pytest.fixture
    def engine(self, engine):
        return Engine({"workers": WORKERS, "protocol": "chat"}, running)

    async def test_constraints_of_every_kind(self, client):
        await suite.check_chat_constraints(client)


async def test_a_salt_keeps_caches_apart(client):
    await suite.check_salt(client)
