"""The contract of a `before = "tool"` plugin: an MCP call goes down, and its result comes up."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeAlias

from proxy.core.request import Caller, Json


@dataclass(frozen=True, slots=True)
class ToolRun:
    """A call that has passed the operator's policy and its schema. Only `arguments` may change."""

    server: str
    name: str
    """The server's own name for the tool, whatever the model was shown."""
    arguments: Json
    caller: Caller


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    is_error: bool = False


NextTool: TypeAlias = Callable[[ToolRun], Awaitable[ToolResult]]
