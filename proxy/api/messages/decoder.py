"""A Messages body as a `Request`. What cannot be honoured is refused, or named in a warning."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from proxy.api import repeats
from proxy.api.body import convert, invalid, unused
from proxy.api.history import answerable, paired
from proxy.api.messages.blocks import message_items, system_items
from proxy.api.messages.edits import ContextManagement, Summarize, read_edits
from proxy.api.messages.tools import Server, ToolRule, Tools
from proxy.api.messages.web import settled
from proxy.api.operation import Incoming
from proxy.api.sampling import Length, SharedBody, Stops
from proxy.api.summaries import resumed
from proxy.api.web import SEARCH, Web
from proxy.config.mcp import HostedTools
from proxy.core.items import Text
from proxy.core.request import Constraint, Json, Mcp, Request, Thinking

# Hints for the vendor's own routing, caching and accounts, which change no answer.
_HINTS = frozenset({"cache_control", "inference_geo", "metadata", "service_tier", "speed"})


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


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


class MessagesBody(SharedBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Length | None = None
    system: str | list[Json] = ""
    tools: tuple[Any, ...] = ()
    """They are checked as they are read, which a list that is known is spared."""
    tool_choice: ToolRule = field(default_factory=ToolRule)
    mcp_servers: tuple[Server, ...] = ()
    stop_sequences: Stops = []
    thinking: _Thinking | None = None
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _Format | None = None
    context_management: ContextManagement = field(default_factory=ContextManagement)
    compaction: Summarize | None = None
    chat_template_kwargs: Json = {}


def decode(
    body: MessagesBody, incoming: Incoming, hosted: HostedTools
) -> tuple[Request, list[str], Web]:
    def read(warnings: list[str]) -> Tools:
        declared = convert(body.tools, tuple[Json, ...], "tools")
        return Tools(declared, body.mcp_servers, hosted, warnings)

    warnings = _unhonoured(body, incoming)
    toolbox = repeats.toolbox(incoming.body, read, (Tools, body.mcp_servers, hosted), warnings)
    items = system_items(body.system, "system", toolbox)
    for index, message in enumerate(body.messages):
        path = f"messages[{index}].content"
        items += message_items(message.role, message.content, path, toolbox)
    if (web := toolbox.web).copies:
        items = settled(items, web.copies, toolbox.written, warnings)
    if items and items[-1] == Text("assistant", ""):
        items.pop()
    history = answerable(tuple(paired(resumed(items), "messages")), "messages", warnings)
    if not history:
        raise invalid("messages", "There is nothing to answer.")
    choice, served = toolbox.choice(_rule(body, incoming, web))
    toolbox.require_some(choice)
    tools, choice, search = toolbox.own.settle(choice)
    sampling = body.sampling(body.max_tokens, None)
    stop = (*sampling.stop, *filter(None, body.stop_sequences))
    shape = body.output_config.format or body.output_format
    own = Constraint("json_schema", shape.schema, "output_config.format") if shape else None
    edits, keep = read_edits(body.context_management.edits or (), body.compaction, warnings)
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
            _thinks(body, incoming),
            body.output_config.effort,
            budget=body.thinking.budget_tokens if body.thinking else None,
            keep=keep,
        ),
        prefill=type(history[-1]) is Text and history[-1].role == "assistant",
        template_args=body.chat_template_kwargs,
        # Only a client that asks for MCP can be expected to know its blocks.
        mcp=Mcp(
            toolbox.sources(),
            visible=bool(toolbox.named),
            choice=served,
            search=search,
            copies=frozenset(web.copies),
            guard=web.guard if web.tools else None,
        ),
        caller=incoming.caller,
        serving=body.serving(incoming),
        edits=edits,
    )
    return request, warnings, web


def _is_claude_code(incoming: Incoming) -> bool:
    return incoming.caller.headers.get("user-agent", "").startswith("claude-cli/")


def _thinks(body: MessagesBody, incoming: Incoming) -> bool | None:
    """Claude Code turns thinking off by leaving the field out. Others leave it to the model."""
    if body.thinking is None:
        return False if _is_claude_code(incoming) else None
    return body.thinking.type != "disabled"


def _rule(body: MessagesBody, incoming: Incoming, web: Web) -> ToolRule:
    """Claude Code's `WebSearch` is a request with no other tool. It takes any reply for results."""
    only_search = len(body.tools) == 1 and SEARCH in web.tools and not web.copies
    if only_search and body.tool_choice.type == "auto" and _is_claude_code(incoming):
        return ToolRule("tool", str(body.tools[0].get("name")))
    return body.tool_choice


def _unhonoured(body: MessagesBody, incoming: Incoming) -> list[str]:
    if body.n > 1:
        raise invalid("n", "A message has one answer.")
    fields = unused(incoming.body, MessagesBody)
    names = [key[:80] for key, value in fields.items() if value and key not in _HINTS]
    if body.output_config.task_budget:
        names.append("output_config.task_budget")
    return [f"not supported, and ignored: {', '.join(names)}"] if names else []
