"""A Messages request's tools, and the blocks that change them in mid-conversation."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from proxy.api import client_tools
from proxy.api.body import convert, invalid
from proxy.api.toolbox import Toolbox, family
from proxy.config.mcp import HostedTools
from proxy.core.items import Call
from proxy.core.request import Json, McpSource, SearchKind, Tool, ToolChoice
from proxy.search import text

_SEARCHES: dict[str, SearchKind] = {
    "tool_search_tool_bm25": "query",
    "tool_search_tool_regex": "pattern",
}


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolRule(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Switch(Struct):
    enabled: bool | None = None
    allowed_tools: tuple[str, ...] | None = None
    defer_loading: bool | None = None


class Server(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    type: Literal["url"] = "url"
    url: str | None = None
    authorization_token: str | None = None
    tool_configuration: _Switch | None = None


class _Toolset(Struct):
    mcp_server_name: str
    default_config: _Switch | None = None
    configs: dict[str, _Switch] | None = None


class _Changed(Struct):
    type: Literal[
        "tool_reference", "tool_definition", "mcp_tool_reference", "mcp_toolset_reference"
    ]
    name: str | None = None
    server_name: str | None = None
    definition: Json | None = None


class Tools(Toolbox):
    def __init__(
        self,
        declared: tuple[Json, ...],
        servers: tuple[Server, ...],
        hosted: HostedTools,
        warnings: list[str],
    ) -> None:
        super().__init__(hosted, warnings)
        self._servers = {server.name: server for server in servers}
        self._kinds: dict[str, str] = {}
        """The types of the hosted tools, by name."""
        self.written: dict[str, Call] = {}
        """By id, the calls that the model wrote where the history shows a web tool's."""
        own: dict[str, _Tool] = {}
        toolsets: dict[str, _Toolset] = {}
        for index, tool in enumerate(declared):
            match wire := self._read(tool, path := f"tools[{index}]"):
                case _Tool() if own.setdefault(wire.name, wire) is not wire:
                    raise invalid("tools", f"Two tools are named {wire.name[:256]!r}.")
                case _Toolset() if toolsets.setdefault(wire.mcp_server_name, wire) is not wire:
                    raise invalid(path, "An MCP server has one toolset.")
        # Any tool in the head may be the client's own search.
        findable = bool(self.own.searches) or not all(x.defer_loading for x in own.values())
        for each in own.values():
            self.own.declare(_tool(each, findable and bool(each.defer_loading)))
        if deferred := [each.name for each in own.values() if each.defer_loading]:
            self.own.groups.append(text.group("functions", None, deferred))
        # A toolset alone names one of the operator's servers.
        for server in (*servers, *map(Server, sorted(toolsets.keys() - self._servers))):
            self.named.append(_source(server, toolsets.get(server.name)))

    def change(self, block: Json, path: str) -> str:
        """Apply a `tool_addition` or a `tool_removal`, and give any text that stands for it."""
        adds, path = block["type"] == "tool_addition", f"{path}.tool"
        wire = convert(block.get("tool"), _Changed, path)
        if wire.type == "tool_definition":
            if not adds:
                raise invalid(f"{path}.type", "A tool is removed by a reference to it.")
            return self._define(convert(wire.definition, Json, f"{path}.definition"), path)
        whole = wire.type == "mcp_toolset_reference"
        name = "" if whole else convert(wire.name, str, f"{path}.name")
        if wire.type != "tool_reference":
            self.switch(convert(wire.server_name, str, f"{path}.server_name"), name, adds)
        elif name not in self._kinds:
            return self.own.load(name) if adds else self.own.remove(name)
        elif adds:
            self.host(self._kinds[name])
        else:
            self.unhost(self._kinds[name])
        return ""

    def choice(self, wire: ToolRule) -> tuple[ToolChoice, tuple[tuple[str, str | None], ...]]:
        """The choice among the client's tools, and the MCP tools that it adds."""
        parallel = not wire.disable_parallel_tool_use
        if wire.type != "tool":
            return ToolChoice("required" if wire.type == "any" else wire.type, None, parallel), ()
        name, after = convert(wire.name, str, "tool_choice.name"), ToolChoice(parallel=parallel)
        if name in self._kinds:
            served = tuple(self.chosen(self._kinds[name], forced=True))
            return ToolChoice("required", (), parallel=False, after=after), served
        return ToolChoice("required", (name,), parallel=False, after=after), ()

    def _read(self, tool: Json, path: str) -> _Tool | _Toolset | None:
        """A hosted tool needs nothing more."""
        match kind := convert(tool.get("type") or "custom", str, f"{path}.type"):
            case "custom":
                return convert(tool, _Tool, path)
            case "mcp_toolset":
                return convert(tool, _Toolset, path)
            case _ if search := _SEARCHES.get(family(kind)):
                self.own.search(family(kind), search)
            case _ if family(kind) not in self.hosted and (own := _client_tool(kind)):
                known = {"description": own.description, "input_schema": own.parameters}
                return convert({"name": own.name} | tool | known, _Tool, path)
            case _:
                self._kinds[str(tool.get("name"))] = kind
                self.host(kind, tool, path)
        return None

    def _define(self, definition: Json, path: str) -> str:
        match wire := self._read(definition, f"{path}.definition"):
            case _Tool() if self.own.headless:
                self.own.declare(_tool(wire, False))
            case _Tool():
                return self.own.add(_tool(wire, True))
            case _Toolset(mcp_server_name=name):
                self.attach(_source(self._servers.get(name) or Server(name), wire))
        return ""


def _client_tool(kind: str) -> Tool | None:
    if family(kind) == "text_editor":
        return client_tools.text_editor(kind.rpartition("_")[2])
    return {"bash": client_tools.BASH, "memory": client_tools.MEMORY}.get(family(kind))


def _tool(wire: _Tool, deferred: bool) -> Tool:
    return Tool(wire.name, wire.description, wire.input_schema, wire.strict, deferred)


def _source(server: Server, toolset: _Toolset | None) -> McpSource:
    older = server.tool_configuration or _Switch()
    allowed = () if older.enabled is False else older.allowed_tools
    configs = (toolset and toolset.configs) or {}
    default = (toolset and toolset.default_config) or _Switch()
    if default.enabled is False:
        allowed = tuple(name for name, config in configs.items() if config.enabled)
    token = server.authorization_token
    return McpSource(
        server.name,
        server.url or None,
        {"authorization": f"Bearer {token}"} if token else {},
        allowed,
        denied=tuple(name for name, config in configs.items() if config.enabled is False),
        defer=default.defer_loading,
        defer_overrides={
            name: config.defer_loading
            for name, config in configs.items()
            if config.defer_loading is not None
        },
    )
