"""vLLM's `VllmEngine` service, which also supplies the tokenizer."""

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
    running_by_loads,
    started,
)

PORT = 21011


@pytest.fixture(scope="module")
def engine():
    # The grammar backend is left at "auto", where the first constrained request decides it.
    command = [DIR / "vllm/bin/vllm", "serve", SMALL, "--grpc", f"--port={PORT}"]
    model = {"workers": [f"grpc://127.0.0.1:{PORT}"], "chat_template": str(TEMPLATE)}
    engine = Engine(model, lambda: running_by_loads(PORT))
    with started("vllm-grpc", [*command, *VLLM_SERVING, *VLLM_ENGINE], engine.running, **VLLM_ENV):
        yield engine


class TestConstraints(suite.Tags):
    pass


class TestBasics(suite.Basics):
    pass


class TestTuned(suite.Basics):
    @pytest.fixture
    def engine(self, engine):
        return engine.tuned()
