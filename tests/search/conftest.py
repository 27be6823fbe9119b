import pytest_asyncio

from tests.api.rig import rigged
from tests.mcp.servers import harbour  # noqa: F401


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def rig(tmp_path_factory, harbour):  # noqa: F811
    """Its MCP server is offered only on request."""
    async with rigged(
        tmp_path_factory.mktemp("rig"),
        mcp={"servers": {"harbour": harbour.table(attach="on_request")}},
        middleware={"constraints": {"compile_seconds": 0}},
    ) as rig:
        yield rig
