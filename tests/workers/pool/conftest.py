import pytest

from proxy.testing import ScriptedWorker, write_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), context_length=4096)


@pytest.fixture
async def one(folder):
    async with ScriptedWorker(folder, respond=lambda _: "one") as worker:
        yield worker


@pytest.fixture
async def two(folder):
    async with ScriptedWorker(folder, respond=lambda _: "two") as worker:
        yield worker
