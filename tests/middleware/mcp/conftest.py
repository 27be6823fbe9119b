from tests.mcp.servers import harbour  # noqa: F401
