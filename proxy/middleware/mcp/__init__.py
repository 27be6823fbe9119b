"""The MCP loop: offer tools, run the model's calls to them, and resume, all in one stream."""

from proxy.middleware.mcp.loop import McpLoop

__all__ = ["McpLoop"]
