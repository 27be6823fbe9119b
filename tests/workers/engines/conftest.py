from contextlib import AsyncExitStack

import pytest

from proxy.config.models import ModelSettings
from proxy.testing import write_model
from proxy.workers.engines import connect


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), special=["<|call|>"], context_length=4096)


@pytest.fixture(params=["grpcio", "lean"])
async def reach(request):
    """Connects an adapter that lasts as long as the test."""
    async with AsyncExitStack() as stack:

        async def reach(url, address=None, **keys):
            keys["connection"] = {"reader": request.param} | keys.get("connection", {})
            settings = ModelSettings(name="model", workers=[url], **keys)
            adapter = await connect(settings.workers[0], settings, address)
            stack.push_async_callback(adapter.aclose)
            return adapter

        yield reach


def pytest_collection_modifyitems(items):
    """The reader matters only to gRPC, so HTTP workers are tested once."""

    def repeats(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        over = str(params.get("worker") or params.get("kind"))
        return params.get("reach") == "lean" and ("http" in over or over == "llamacpp")

    items[:] = [item for item in items if not repeats(item)]
