"""`[mcp]`, the servers, and `[middleware.mcp]`, the loop that uses them."""

from pydantic import PositiveInt

from proxy.config.base import Table


class McpLoopSettings(Table):
    enabled: bool = True
    max_rounds: PositiveInt = 10


class McpSettings(Table):
    servers: dict[str, Table] = {}
