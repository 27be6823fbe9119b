"""A Messages body as a `Request`. What cannot be honoured is refused, or named in a warning."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from proxy.api.body import convert, invalid, unused
from proxy.api.history import answerable, paired
from proxy.api.messages.blocks import message_items, system_items
from proxy.api.operation import Incoming
from proxy.api.sampling import Length, SharedBody, Stops
from proxy.api.toolbox import Toolbox
from proxy.config.mcp import HostedTools
from proxy.core.items import Text
from proxy.core.request import Constraint, Json, Mcp, McpSource, Request, Thinking, Tool, ToolChoice

# Hints for the vendor's own routing, caching and accounts, which change no answer.
_HINTS = frozenset({"cache_control", "inference_geo", "metadata", "service_tier", "speed"})


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None


class _ToolRule(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None
    task_budget: object = None


class _Switch(Struct):
    enabled: bool | None = None
    allowed_tools: tuple[str, ...] | None = None


class _Server(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    type: Literal["url"] = "url"
    url: str | None = None
    authorization_token: str | None = None
    tool_configuration: _Switch | None = None


class _Toolset(Struct):
    mcp_server_name: str
    default_config: _Switch | None = None
    configs: dict[str, _Switch] | None = None


class _Edit(Struct):
    type: str
    keep: str | Json | None = None

    @property
    def keeps_thoughts(self) -> bool:
        return self.type == "clear_thinking_20251015" and self.keep in ("all", {"type": "all"})


class _ContextManagement(Struct):
    edits: tuple[_Edit, ...] | None = None


class MessagesBody(SharedBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Length | None = None
    system: str | list[Json] = ""
    tools: tuple[Json, ...] = ()
    tool_choice: _ToolRule = field(default_factory=_ToolRule)
    mcp_servers: tuple[_Server, ...] = ()
    stop_sequences: Stops = []
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    context_management: _ContextManagement = field(default_factory=_ContextManagement)
    chat_template_kwargs: Json = {}


def decode(
    body: MessagesBody, incoming: Incoming, hosted: HostedTools
) -> tuple[Request, list[str]]:
    warnings = _unhonoured(body, incoming)
    items = system_items(body.system, "system", warnings)
    for index, message in enumerate(body.messages):
        path = f"messages[{index}].content"
        items += message_items(message.role, message.content, path, warnings)
    if items and items[-1] == Text("assistant", ""):
        items.pop()
    history = answerable(tuple(paired(items, "messages")), "messages", warnings)
    if not history:
        raise invalid("messages", "There is nothing to answer.")
    toolbox = Toolbox(hosted, warnings)
    tools, kinds = _tools(body, toolbox)
    choice, served = _choice(body.tool_choice, kinds, toolbox)
    sampling = body.sampling(body.max_tokens, None)
    stop = (*sampling.stop, *filter(None, body.stop_sequences))
    shape = body.output_config.format or body.output_format
    own = Constraint("json_schema", shape.schema, "output_config.format") if shape else None
    request = Request(
        incoming.id,
        body.model,
        history,
        tools=tools,
        tool_choice=choice,
        constraint=body.constraint(own),
        # The field is required, so clients send their vendor's maximum and mean "no limit".
        sampling=replace(sampling, stop=stop, clamp=True),
        thinking=Thinking(
            None if body.thinking is None else body.thinking.type != "disabled",
            body.output_config.effort,
            budget=body.thinking.budget_tokens if body.thinking else None,
            keep=any(edit.keeps_thoughts for edit in body.context_management.edits or ()) or None,
        ),
        prefill=type(history[-1]) is Text and history[-1].role == "assistant",
        template_args=body.chat_template_kwargs,
        # Only a client that asks for MCP can be expected to know its blocks.
        mcp=Mcp(toolbox.sources(), visible=bool(toolbox.named), choice=served),
        caller=incoming.caller,
    )
    return request, warnings


def _unhonoured(body: MessagesBody, incoming: Incoming) -> list[str]:
    if body.n > 1:
        raise invalid("n", "A message has one answer.")
    fields = unused(incoming.body, MessagesBody)
    names = [key[:80] for key, value in fields.items() if value and key not in _HINTS]
    edits = (edit for edit in body.context_management.edits or () if not edit.keeps_thoughts)
    names += [f"context_management ({edit.type[:80]})" for edit in edits][:8]
    if body.output_config.task_budget:
        names.append("output_config.task_budget")
    return [f"not supported, and ignored: {', '.join(names)}"] if names else []


def _tools(body: MessagesBody, toolbox: Toolbox) -> tuple[tuple[Tool, ...], dict[str, str]]:
    """The client's own tools, and the types of the hosted ones by name."""
    tools, kinds = [], {}
    toolsets: dict[str, _Toolset] = {}
    for index, tool in enumerate(body.tools):
        path = f"tools[{index}]"
        match kind := convert(tool.get("type") or "custom", str, f"{path}.type"):
            case "custom":
                wire = convert(tool, _Tool, path)
                tools.append(Tool(wire.name, wire.description, wire.input_schema, wire.strict))
            case "mcp_toolset":
                toolset = convert(tool, _Toolset, path)
                if toolsets.setdefault(toolset.mcp_server_name, toolset) is not toolset:
                    raise invalid(path, "An MCP server has one toolset.")
            case _:
                kinds[str(tool.get("name"))] = kind
                toolbox.host(kind)
    # A toolset alone names one of the operator's servers.
    unlisted = toolsets.keys() - {server.name for server in body.mcp_servers}
    for server in (*body.mcp_servers, *map(_Server, sorted(unlisted))):
        toolbox.named.append(_source(server, toolsets.get(server.name)))
    return tuple(tools), kinds


def _source(server: _Server, toolset: _Toolset | None) -> McpSource:
    older = server.tool_configuration or _Switch()
    allowed = () if older.enabled is False else older.allowed_tools
    configs = (toolset and toolset.configs) or {}
    if toolset and toolset.default_config and toolset.default_config.enabled is False:
        allowed = tuple(name for name, config in configs.items() if config.enabled)
    denied = tuple(name for name, config in configs.items() if config.enabled is False)
    token = server.authorization_token
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return McpSource(server.name, server.url or None, headers, allowed, denied=denied)


def _choice(
    wire: _ToolRule, kinds: dict[str, str], toolbox: Toolbox
) -> tuple[ToolChoice, tuple[tuple[str, str | None], ...]]:
    if wire.type != "tool":
        mode: Literal["none", "auto", "required"] = "required" if wire.type == "any" else wire.type
        return ToolChoice(mode, None, not wire.disable_parallel_tool_use), ()
    name = convert(wire.name, str, "tool_choice.name")
    after = ToolChoice(parallel=not wire.disable_parallel_tool_use)
    if name in kinds:
        served = tuple(toolbox.chosen(kinds[name], forced=True))
        return ToolChoice("required", (), parallel=False, after=after), served
    return ToolChoice("required", (name,), parallel=False, after=after), ()
