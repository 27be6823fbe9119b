"""A real MCP server whose state shows how often a tool ran."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("ledger", log_level="CRITICAL")
entries: list[str] = []


@server.tool()
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"sum={a + b}"


@server.tool()
def record(entry: str) -> str:
    """Write an entry, and count its copies."""
    entries.append(entry)
    return f"copies={entries.count(entry)}"


@server.tool()
def jam() -> str:
    """Always fail."""
    raise ToolError("the ledger is jammed")


if __name__ == "__main__":
    server.run()
