"""vLLM's Rust frontend and its `vllm.Inference` service."""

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

HTTP_PORT, PORT = 21030, 21031


@pytest.fixture(scope="module")
def engine():
    command = [
        *(DIR / "vllm-rs", "serve", SMALL, "--python", DIR / "vllm/bin/python"),
        *(f"--port={HTTP_PORT}", f"--grpc-port={PORT}", *VLLM_SERVING),
        *("--", *VLLM_ENGINE, "--distributed-executor-backend=uni"),
    ]
    model = {
        "workers": [f"grpc://127.0.0.1:{PORT}"],
        "chat_template": str(TEMPLATE),
        # In vLLM 0.32 this frontend uses guidance, whatever the engine is set to.
        "grammar_backend": "guidance",
    }
    engine = Engine(model, lambda: running_by_metrics(HTTP_PORT))
    env = VLLM_ENV | {"VLLM_RUST_FRONTEND_PATH": str(DIR / "vllm-rs")}
    with started("vllm-native", command, engine.running, **env):
        yield engine


class TestBasics(suite.Basics):
    async def test_a_choice_and_a_regex(self, client):
        await suite.check_choice(client)
        await suite.check_regex(client)


class TestTuned(suite.Basics):
    @pytest.fixture
    def engine(self, engine):
        return engine.tuned()


async def test_a_salt_keeps_caches_apart(client):
    await suite.check_salt(client)
