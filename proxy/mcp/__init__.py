"""MCP servers: the connections to them, and the tools that each request may use."""

from proxy.mcp.catalog import Offered, Toolset
from proxy.mcp.hub import Hub
from proxy.mcp.tools import Outcome

__all__ = ["Hub", "Offered", "Outcome", "Toolset"]
