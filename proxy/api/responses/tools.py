"""A Responses request's tools as the flat list of functions that a model is offered.

A namespaced tool keeps its own name unless another tool shares it (`namespace__tool`). A name never
changes once it is given, whatever the conversation adds later.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct

from proxy.api import custom
from proxy.api.body import convert, invalid
from proxy.api.openai import mcp_source
from proxy.api.responses import actions
from proxy.api.responses.echo import echoed
from proxy.api.toolbox import Toolbox, family
from proxy.api.web import SEARCH
from proxy.config.mcp import HostedTools
from proxy.core.request import Json, Tool, ToolChoice
from proxy.search import text

Placed: TypeAlias = tuple[str, Json]
"""An object, after its place in the body."""
_Key: TypeAlias = tuple[str | None, str]

_MCP_SECRETS = ("authorization", "headers", "server_url")
_TYPED = ""
"""In the key of a tool that is known by its type. A function without a namespace has None."""
_SEARCH = _TYPED, "tool_search"


class _Format(custom.Grammar, kw_only=True):
    type: Literal["text", "grammar"]


class _Function(Struct, omit_defaults=True):
    type: Literal["function", "custom"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _Format | None = None
    defer_loading: bool | None = None


class _Namespace(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    tools: list[_Function]
    description: str | None = None


class _Search(Struct):
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: Json | None = None


class Reference(Struct):
    type: str
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None


class _Allowed(Struct):
    mode: Literal["none", "auto", "required"]
    tools: list[Reference]


@dataclass(frozen=True, slots=True)
class Target:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"
    """Its `type`."""


@dataclass(slots=True)
class _Entry:
    path: str
    key: _Key
    wire: _Function
    space: _Namespace | None = None

    @property
    def qualified(self) -> str:
        if self.key[0] == _TYPED and self.key != _SEARCH:
            return f"builtin_{self.wire.name}"
        return f"{self.space.name.rstrip('_')}__{self.wire.name}" if self.space else self.wire.name


class Tools(Toolbox):
    def __init__(
        self, declared: Iterable[Placed], hosted: HostedTools, warnings: list[str]
    ) -> None:
        super().__init__(hosted, warnings)
        self.echo: list[msgspec.Raw] = []
        """The tools in use, for the response."""
        self._names: dict[_Key, str] = {}
        self._spaces: dict[str | None, list[str]] = {}
        self._entries: dict[str, _Entry] = {}
        self._qualified: dict[str, _Entry] = {}
        """A model may write the namespace where it need not."""
        self.add(declared)

    def _collections(self) -> Iterable[object]:
        by_name = self._names, self._entries, self._qualified
        return *super()._collections(), self.echo, *by_name, *self._spaces.values()

    def name(self, name: str, namespace: str | None) -> str:
        """What the model calls a tool that the client names."""
        plain = self._names.get((None, name), name) if namespace in (None, "", name) else name
        return self._names.get((namespace or None, name), plain)

    def target(self, name: str) -> Target:
        """What the client calls a tool that the model names."""
        if (entry := self._entries.get(name) or self._qualified.get(name)) is None:
            return Target(name)
        wire, namespace = entry.wire, entry.key[0]
        if namespace == _TYPED:
            return Target(name, None, entry.key[1])
        # OpenAI gives a function that its search loaded a namespace of that function's name, and
        # the Agents SDK knows it by no other.
        if self.own.searches and wire.defer_loading and wire.type == "function":
            namespace = namespace or wire.name
        return Target(wire.name, namespace, wire.type)

    def typed(self, kind: str) -> str:
        """What the model calls a tool that the client knows by its type."""
        return self._names.get((_TYPED, kind), kind)

    def add(self, declared: Iterable[Placed]) -> list[str]:
        """Offer more tools, and give the lines that announce them. The first go in the head."""
        first = self.own.headless
        entries = self._named(x for path, tool in declared for x in self._read(path, tool))
        findable = _SEARCH in self._names
        lines, waiting = [], []
        described: set[str | None] = set()
        for name, entry in entries.items():
            deferred = findable and bool(entry.wire.defer_loading)
            tool = self._tool(name, entry, None if deferred else described)
            known = None if name in self.own.removed else self.own.tools.get(name)
            if deferred and known and known.deferred:
                self.own.tools[name] = tool  # It stays found, if it was.
            elif deferred or first:
                self.own.declare(tool)
                waiting += [(name, entry)] if deferred else []
            else:
                lines.append(self.own.add(tool))
        if first:
            self.own.groups += _groups(waiting)
        return lines

    def found(self, listed: Iterable[Placed], by_us: bool) -> Iterator[str]:
        """Load what a search found, and give the lines of its result."""
        described: set[str | None] = set()
        for path, tool in listed:
            if tool.get("type") == "mcp" and by_us:
                yield from map(text.reference, mcp_source(tool, path).allowed or ())
                continue
            before = len(self.echo)
            entries = [*self._read(path, tool)]
            del self.echo[before:]
            for entry in entries:
                name = self._names.get(entry.key, "")
                if (known := self._entries.get(name)) and _same(known.wire, entry.wire):
                    yield self.own.load(name)
                else:
                    [name] = self._named([entry])
                    yield self.own.add(self._tool(name, entry, None if by_us else described))

    def listed(self, name: str) -> Json | None:
        """One of the client's tools, as a search's output has it."""
        if (entry := self._entries.get(name)) is None:
            return None
        tool: Json = msgspec.to_builtins(entry.wire)
        if (space := entry.space) is None:
            return tool
        about = {"name": space.name, "description": space.description or ""}
        return {"type": "namespace"} | about | {"tools": [tool]}

    def change(self, wire: Reference, path: str, on: bool) -> list[str]:
        """Restore or remove what a reference selects, and give the lines that say so."""
        names = self._selected(wire, path)
        if wire.type == "mcp":
            label = convert(wire.server_label, str, f"{path}.server_label")
            self.switch(label, wire.name or "", on)
        elif names is None:
            (self.host if on else self.unhost)(wire.type)
        return [*map(self.own.load if on else self.own.remove, names or ())]

    def choice(
        self, wire: Literal["none", "auto", "required"] | Json, parallel: bool
    ) -> tuple[ToolChoice, tuple[tuple[str, str | None], ...]]:
        """The choice among the client's tools, and the MCP tools that it adds."""
        if isinstance(wire, str):
            return ToolChoice(wire, None, parallel), ()
        after = None
        if named := wire.get("type") != "allowed_tools":
            after = ToolChoice(parallel=parallel)
            allowed = _Allowed("required", [convert(wire, Reference, "tool_choice")])
            parallel = parallel and allowed.tools[0].name is None
        else:
            allowed = convert(wire, _Allowed, "tool_choice")
        names: list[str] = []
        served: list[tuple[str, str | None]] = []
        spaces: dict[str, None] = {}
        for tool in allowed.tools:
            if tool.type == "namespace":
                spaces[convert(tool.name, str, "tool_choice.name")] = None
            elif (own := self._selected(tool, "tool_choice")) is not None:
                names += own
            elif tool.type == "mcp":
                label = convert(tool.server_label, str, "tool_choice.server_label")
                served.append((label, tool.name))
            else:
                served += self.chosen(tool.type, forced=named)
        names += (name for space in spaces for name in self._spaces.get(space, ()))
        return ToolChoice(allowed.mode, tuple(names), parallel, after), tuple(served)

    def _selected(self, wire: Reference, path: str) -> list[str] | None:
        """None for a hosted or an MCP tool."""
        if wire.type == "tool_search" or (_TYPED, wire.type) in self._names:
            return [self.typed(wire.type)]
        if wire.type not in ("function", "custom", "namespace"):
            return None
        name = convert(wire.name, str, f"{path}.name")
        if wire.type == "namespace":
            return self._spaces.get(name, [])
        return [self.name(name, wire.namespace)]

    def _read(self, path: str, tool: Json) -> Iterator[_Entry]:
        match kind := convert(tool.get("type"), str, f"{path}.type"):
            case "function" | "custom":
                wire = convert(tool, _Function, path)
                yield _Entry(path, (None, wire.name), wire)
            case "namespace":
                space = convert(tool, _Namespace, path)
                yield from (_Entry(path, (space.name, x.name), x, space) for x in space.tools)
                tool = tool | {"description": space.description or ""}
            case "tool_search":
                yield from self._search(path, convert(tool, _Search, path))
            case "mcp" if path.startswith("tools"):
                self.named.append(mcp_source(tool, path))
            case "mcp":
                self.attach(mcp_source(tool, path))
            case _ if own := actions.definition(kind, tool, path, kind in self.hosted):
                wire = _Function("function", own.name, own.description, own.parameters)
                yield _Entry(path, (_TYPED, kind), wire)
            case _:
                if (stand_in := self.host(kind, tool, path)) is None:
                    return
                if family(kind) != SEARCH or stand_in.report == "mcp":
                    tool = {"type": "mcp", "server_label": stand_in.server}
        self.echo.append(echoed(without_secrets(tool)))

    def _search(self, path: str, wire: _Search) -> Iterator[_Entry]:
        """It replaces any earlier search, whoever ran that one."""
        name = self._names.setdefault(_SEARCH, self._free(_SEARCH[1]))
        if wire.execution != "client":
            self._entries.pop(name, None)
            self.own.search(name, "query")
            return
        self.own.searches.pop(name, None)
        usual = text.search_tool(_SEARCH[1], "query", ())
        description = wire.description or usual.description
        own = _Function("function", usual.name, description, wire.parameters or usual.parameters)
        yield _Entry(path, _SEARCH, own)

    def _named(self, entries: Iterable[_Entry]) -> dict[str, _Entry]:
        """The entries by the names that the model sees. Of two in the input, the later holds."""
        batch: dict[_Key, _Entry] = {}
        for entry in entries:
            if entry.key in batch and entry.path.startswith("tools"):
                raise invalid(entry.path, f"Two tools are named {entry.wire.name[:80]!r}.")
            batch[entry.key] = entry
        shared = Counter(name for _, name in batch)
        named = {}
        for key, entry in batch.items():
            space, name = key
            if key not in self._names:
                clash = shared[name] > 1 or self._taken(name)
                self._names[key] = self._free(entry.qualified) if clash else name
                self._spaces.setdefault(space, []).append(self._names[key])
            name = self._names[key]
            if entry.space:
                self._qualified[entry.qualified] = entry
            named[name] = self._entries[name] = entry
        return named

    def _taken(self, name: str) -> bool:
        return name in self._entries or name == self._names.get(_SEARCH)

    def _free(self, name: str) -> str:
        free, number = name, 1
        while self._taken(free):
            number += 1
            free = f"{name}_{number}"
        return free

    def _tool(self, name: str, entry: _Entry, described: set[str | None] | None) -> Tool:
        """Once is enough for a namespace's description. A deferred tool, which has no `described`,
        goes without: the search tool's description has it."""
        wire, space, note = entry.wire, entry.space, None
        if space:
            note = f"[{space.name}]"
            if described is not None and space.name not in described:
                described.add(space.name)
                note = f"{note} {space.description or ''}".strip()
        lines = [note, wire.description]
        if wire.format and wire.format.type == "grammar":
            lines.append(custom.shown(wire.name, wire.format, self.warnings))
        parameters = custom.PARAMETERS if wire.type == "custom" else wire.parameters
        return Tool(
            name, "\n".join(filter(None, lines)) or None, parameters, wire.strict, described is None
        )


def _same(one: _Function, other: _Function) -> bool:
    return msgspec.structs.replace(one, defer_loading=other.defer_loading) == other


def _groups(waiting: list[tuple[str, _Entry]]) -> Iterator[str]:
    spaces: dict[tuple[str, str | None], list[str]] = {}
    for name, entry in waiting:
        about = (entry.space.name, entry.space.description) if entry.space else ("functions", None)
        spaces.setdefault(about, []).append(name)
    return (text.group(*about, names) for about, names in spaces.items())


def flattened(wire: Json) -> Json:
    """A `tool_choice` in this API's spelling. Chat's nests the fields under the type."""
    kind = wire.get("type")
    if kind in ("function", "custom", "allowed_tools") and isinstance(wire.get(kind), dict):
        wire = wire[kind] | {key: value for key, value in wire.items() if key != kind}
    if kind == "allowed_tools" and isinstance(tools := wire.get("tools"), list):
        tools = [flattened(x) if isinstance(x, dict) else x for x in tools]
        return wire | {"tools": tools, "mode": "auto" if wire.get("mode") is None else wire["mode"]}
    return wire


def without_secrets(tool: Json) -> Json:
    """An MCP server's address counts as one, since some hold a key."""
    if tool.keys().isdisjoint(_MCP_SECRETS):
        return tool
    return {key: value for key, value in tool.items() if key not in _MCP_SECRETS}
