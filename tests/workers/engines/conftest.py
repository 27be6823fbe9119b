from contextlib import AsyncExitStack

import pytest

from proxy.config.models import ModelSettings
from proxy.testing import write_model
from proxy.workers.engines import connect


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), special=["<|call|>"], context_length=4096)


@pytest.fixture
async def reach():
    """Connects an adapter that lasts as long as the test."""
    async with AsyncExitStack() as stack:

        async def reach(url, address=None, chat=None, **keys):
            settings = ModelSettings(name="model", workers=[url], **keys)
            adapter = await connect(settings.workers[0], settings, address, chat)
            stack.push_async_callback(adapter.aclose)
            return adapter

        yield reach
