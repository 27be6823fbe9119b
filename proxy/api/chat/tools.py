"""A Chat Completions request's tools, and its choice among them."""

from functools import cache
from typing import Literal

from msgspec import Struct

from proxy.api import custom
from proxy.api.body import convert, invalid
from proxy.api.openai import mcp_source
from proxy.core.request import Json, McpSource, Tool, ToolChoice


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _FunctionTool(Struct):
    function: _Function


class _Format(Struct):
    type: Literal["text", "grammar"]
    grammar: custom.Grammar | None = None


class _Custom(Struct):
    name: str
    description: str | None = None
    format: _Format | None = None


class _CustomTool(Struct):
    custom: _Custom


class _Name(Struct):
    name: str


class _Named(Struct):
    type: str = "function"
    function: _Name | None = None
    custom: _Name | None = None

    def name(self, path: str) -> str:
        if (named := self.custom if self.type == "custom" else self.function) is None:
            raise invalid(f"{path}.{self.type[:80]}", "This field is required.")
        return named.name


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Named]


class ChoiceObject(_Named):
    type: Literal["function", "custom", "allowed_tools"] = "function"
    allowed_tools: _AllowedTools | None = None


class Tools:
    def __init__(self, declared: tuple[Json, ...], warnings: list[str]) -> None:
        self.offered: list[Tool] = []
        self.sources: list[McpSource] = []
        self.custom: set[str] = set()
        for index, tool in enumerate(declared):
            path = f"tools[{index}]"
            match tool.get("type", "function"):
                case "function":
                    own = convert(tool, _FunctionTool, path).function
                    self.offered.append(Tool(own.name, own.description, own.parameters, own.strict))
                case "custom":
                    self._add_custom(convert(tool, _CustomTool, path).custom, path, warnings)
                case "mcp":
                    self.sources.append(mcp_source(tool, path))
                case _:
                    raise invalid(f"{path}.type", "Use function, custom or mcp.")

    def _add_custom(self, wire: _Custom, path: str, warnings: list[str]) -> None:
        lines = [wire.description]
        if wire.format and wire.format.type == "grammar":
            if wire.format.grammar is None:
                raise invalid(f"{path}.custom.format.grammar", "This field is required.")
            lines.append(custom.shown(wire.name, wire.format.grammar, warnings))
        description = "\n".join(filter(None, lines)) or None
        self.offered.append(Tool(wire.name, description, custom.PARAMETERS))
        self.custom.add(wire.name)


@cache
def _unnamed(mode: Literal["none", "auto", "required"], parallel: bool) -> ToolChoice:
    return ToolChoice(mode, None, parallel)


def tool_choice(
    wire: Literal["none", "auto", "required"] | ChoiceObject, parallel: bool
) -> ToolChoice:
    if isinstance(wire, str):
        return _unnamed(wire, parallel)
    if wire.type != "allowed_tools":
        after = ToolChoice(parallel=parallel)
        return ToolChoice("required", (wire.name("tool_choice"),), parallel=False, after=after)
    path = "tool_choice.allowed_tools"
    if (allowed := wire.allowed_tools) is None:
        raise invalid(path, "This field is required.")
    names = tuple(tool.name(f"{path}.tools[{at}]") for at, tool in enumerate(allowed.tools))
    return ToolChoice(allowed.mode, names, parallel)
