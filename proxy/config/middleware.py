"""`[middleware]`, the five built-in stages, and `[[plugins]]`, those of third parties."""

from typing import Any, Literal

from pydantic import Field

from proxy.config.base import Table
from proxy.config.constraints import ConstraintsSettings
from proxy.config.mcp import McpLoopSettings


class Toggle(Table):
    enabled: bool = True


class ReasoningSettings(Toggle):
    field: Literal["reasoning_content", "reasoning"] = "reasoning_content"


class MiddlewareSettings(Table):
    tool_choice: Toggle = Toggle()
    constraints: ConstraintsSettings = ConstraintsSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    tool_calls: Toggle = Toggle()
    mcp: McpLoopSettings = McpLoopSettings()


class PluginSettings(Toggle):
    use: str = Field(min_length=1)
    """An entry point's name, `package.module:Class`, or `file.py:Class`."""
    before: str = "mcp"
    """One of the positions in the chain's table."""
    settings: dict[str, Any] = Field({}, repr=False)
