"""`[hosted_tools.NAME]`: MCP tools that stand in for a tool that a vendor would host."""

from collections.abc import Mapping
from typing import TypeAlias

from pydantic import Field

from proxy.config.base import Table


class HostedTool(Table):
    server: str
    """The label of a configured MCP server."""
    tools: tuple[str, ...] | None = Field(None, min_length=1)
    """Left out: all of the server's tools."""


HostedTools: TypeAlias = Mapping[str, HostedTool]
"""By the tool's `type`, less any `_preview` or date: `web_search`, `code_interpreter`, ..."""
