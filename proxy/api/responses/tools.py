"""A Responses request's tools as the flat list of functions that a model is offered.

A namespaced tool keeps its own name unless another tool shares it (`namespace__tool`).
"""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from proxy.api import custom
from proxy.api.body import convert, invalid
from proxy.api.openai import mcp_source
from proxy.api.toolbox import Toolbox
from proxy.config.mcp import HostedTools
from proxy.core.request import Json, Tool, ToolChoice

_MCP_SECRETS = ("authorization", "headers", "server_url")


class _Format(custom.Grammar, kw_only=True):
    type: Literal["text", "grammar"]


class _Function(Struct):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None


class _Namespace(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    tools: list[_Function]
    description: str | None = None


class _Chosen(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Chosen]


@dataclass(frozen=True, slots=True)
class Target:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False

    @property
    def qualified(self) -> str:
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class Tools(Toolbox):
    def __init__(
        self, declared: list[tuple[str, Json]], hosted: HostedTools, warnings: list[str]
    ) -> None:
        """`declared` has each tool with its place in the body."""
        super().__init__(hosted, warnings)
        self.echo: list[Json] = []
        """The tools in use, for the response."""
        self._own: dict[tuple[str | None, str], tuple[Target, Tool]] = {}
        for path, tool in declared:
            self._read(path, tool)
        shared = Counter(name for _, name in self._own)
        self._names = {
            key: target.qualified if shared[target.name] > 1 else target.name
            for key, (target, _) in self._own.items()
        }
        self.offered = tuple(
            Tool(self._names[key], tool.description, tool.parameters, tool.strict)
            for key, (_, tool) in self._own.items()
        )
        self.targets = {target.qualified: target for target, _ in self._own.values()}
        """By every name that a model may call them."""
        self.targets |= {self._names[key]: target for key, (target, _) in self._own.items()}

    def name(self, name: str, namespace: str | None) -> str:
        """What the model calls a tool that the client names."""
        return self._names.get((namespace or None, name), name)

    def choice(
        self, wire: Literal["none", "auto", "required"] | Json, parallel: bool
    ) -> tuple[ToolChoice, tuple[tuple[str, str | None], ...]]:
        """The choice among the client's tools, and the MCP tools that it adds."""
        if isinstance(wire, str):
            return ToolChoice(wire, None, parallel), ()
        after = None
        if named := wire.get("type") != "allowed_tools":
            after = ToolChoice(parallel=parallel)
            allowed = _Allowed("required", [convert(wire, _Chosen, "tool_choice")])
            parallel = parallel and allowed.tools[0].name is None
        else:
            allowed = convert(wire, _Allowed, "tool_choice")
        names: list[str] = []
        spaces: set[str] = set()
        served: list[tuple[str, str | None]] = []
        for tool in allowed.tools:
            if tool.type in ("function", "custom"):
                name = convert(tool.name, str, "tool_choice.name")
                names.append(self.name(name, tool.namespace))
            elif tool.type == "namespace":
                spaces.add(convert(tool.name, str, "tool_choice.name"))
            elif tool.type == "mcp":
                label = convert(tool.server_label, str, "tool_choice.server_label")
                served.append((label, tool.name))
            else:
                served += self.chosen(tool.type, forced=named)
        names += (name for (space, _), name in self._names.items() if space in spaces)
        return ToolChoice(allowed.mode, tuple(names), parallel, after), tuple(served)

    def _read(self, path: str, tool: Json) -> None:
        match kind := convert(tool.get("type"), str, f"{path}.type"):
            case "function" | "custom":
                self._add(path, convert(tool, _Function, path), None, "")
            case "namespace":
                space = convert(tool, _Namespace, path)
                note = f"[{space.name}] {space.description or ''}"
                for function in space.tools:
                    self._add(path, function, space.name, note)
                    note = f"[{space.name}]"  # Once is enough for the description.
                tool = tool | {"description": space.description or ""}
            case "mcp":
                self.named.append(mcp_source(tool, path))
            case _:
                if (stand_in := self.host(kind)) is None:
                    return
                tool = {"type": "mcp", "server_label": stand_in.server}
        self.echo.append(without_secrets(tool))

    def _add(self, path: str, wire: _Function, namespace: str | None, note: str) -> None:
        key = namespace, wire.name
        # A tool that the input adds may be declared again; the later one holds.
        if key in self._own and path.startswith("tools"):
            raise invalid(path, f"Two tools are named {wire.name[:80]!r}.")
        lines = [note.strip(), wire.description]
        if wire.format and wire.format.type == "grammar":
            lines.append(custom.shown(wire.name, wire.format, self.warnings))
        is_custom = wire.type == "custom"
        parameters = custom.PARAMETERS if is_custom else wire.parameters
        tool = Tool(wire.name, "\n".join(filter(None, lines)) or None, parameters, wire.strict)
        self._own[key] = Target(wire.name, namespace, is_custom), tool


def flattened(wire: Json) -> Json:
    """A `tool_choice` in this API's spelling. Chat's nests the fields under the type."""
    kind = wire.get("type")
    if kind in ("function", "custom", "allowed_tools") and isinstance(wire.get(kind), dict):
        wire = wire[kind] | {key: value for key, value in wire.items() if key != kind}
    if kind == "allowed_tools" and isinstance(tools := wire.get("tools"), list):
        return wire | {"tools": [flattened(x) if isinstance(x, dict) else x for x in tools]}
    return wire


def without_secrets(tool: Json) -> Json:
    """An MCP server's address counts as one, since some hold a key."""
    return {key: value for key, value in tool.items() if key not in _MCP_SECRETS}
