"""`[middleware]`, the five built-in stages, and `[[plugins]]`, those of third parties."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from proxy.config.base import Table, resolve
from proxy.config.files import note
from proxy.config.mcp import McpLoopSettings


class Toggle(Table):
    enabled: bool = True


class ConstraintsSettings(Toggle):
    strict_level: Literal["auto", "function", "parameter"] = "auto"
    max_calls: int = Field(16, ge=1, le=1024)
    """In one reply that can hold nothing but calls. Small models repeat a forced call for ever."""
    compile_seconds: float = Field(5, ge=0)
    """Processor time for trying a new grammar where xgrammar is installed. 0 skips the trial."""


class ReasoningSettings(Toggle):
    field: Literal["reasoning_content", "reasoning"] = "reasoning_content"


class ToolCallsSettings(Toggle):
    repair: bool = False
    repair_attempts: int = Field(2, ge=1, le=10)
    """In one round."""


class MiddlewareSettings(Table):
    tool_choice: Toggle = Toggle()
    constraints: ConstraintsSettings = ConstraintsSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    tool_calls: ToolCallsSettings = ToolCallsSettings()
    mcp: McpLoopSettings = McpLoopSettings()


class PluginSettings(Toggle):
    use: str = Field(min_length=1)
    """An entry point's name, `package.module:Class`, or `file.py:Class`."""
    before: str = "mcp"
    """One of the positions in the chain's table."""
    settings: dict[str, Any] = Field({}, repr=False)

    @model_validator(mode="after")
    def _note_the_file(self) -> Self:
        if self.enabled and (module := self.use.rpartition(":")[0]).endswith(".py"):
            note(resolve(Path(module)))
        return self
