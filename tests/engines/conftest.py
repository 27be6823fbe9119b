"""Each module has an `engine` fixture of module scope, so one engine runs at a time."""

import pytest

pytest.register_assert_rewrite("tests.engines.suite")


@pytest.fixture
async def client(engine):
    async with engine.client() as client:
        yield client
