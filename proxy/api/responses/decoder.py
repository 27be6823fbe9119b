"""A Responses body as a `Request`. What cannot be honoured is refused, or named in a warning."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from proxy.api import repeats
from proxy.api.body import convert, invalid, unused
from proxy.api.history import answerable, paired
from proxy.api.openai import HINTS, Budget, Effort, thinking
from proxy.api.operation import Incoming
from proxy.api.responses.items import InputReplay
from proxy.api.responses.records import without_orphans
from proxy.api.responses.summaries import Management, Packed, blank, read_edits
from proxy.api.responses.tools import Tools, flattened, without_secrets
from proxy.api.sampling import Alternatives, Count, SharedBody
from proxy.config.mcp import HostedTools
from proxy.core.items import Text
from proxy.core.request import Constraint, Json, Mcp, Request

_MCP_ITEMS = ("mcp_call", "mcp_approval_request", "mcp_approval_response")
_REFUSED = {
    "background": "Background responses are not supported. Stream the response instead.",
    "prompt": "Stored prompts are not supported. Use instructions.",
}


class _Format(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct, omit_defaults=True):
    format: _Format | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


_KEEPS: dict[str | None, bool] = {"all_turns": True, "current_turn": False}


class _Reasoning(Struct):
    effort: Effort | None = None
    context: str | None = None


class _Update(Struct):
    reasoning: Json | None = None
    text: _Text | None = None


class _Conversation(Struct):
    id: str


class ResponsesBody(SharedBody, kw_only=True):
    input: str | list[Json] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    conversation: str | _Conversation | None = None
    store: bool = True
    tools: tuple[Any, ...] = ()
    """They are checked as they are read, which a list that is known is spared."""
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    max_output_tokens: Count | None = None
    text: _Text = msgspec.field(default_factory=_Text)
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    thinking_token_budget: Budget | None = None
    include: tuple[str, ...] = ()
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Annotated[tuple[Management, ...], Meta(max_length=16)] = ()
    metadata: dict[str, str] = {}
    chat_template_kwargs: Json = {}
    include_reasoning: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.tool_choice, dict):
            self.tool_choice = flattened(self.tool_choice)

    @property
    def conversation_id(self) -> str | None:
        named = self.conversation
        return (named.id if isinstance(named, _Conversation) else named) or None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"type": "message", "role": "user", "content": self.input}]
        return self.input


@dataclass(frozen=True, slots=True)
class Decoded:
    request: Request
    echo: Json
    """The fields of the response that repeat the request."""
    tools: Tools
    show_thoughts: bool
    pack_thoughts: bool
    warnings: list[str]
    compaction: Packed
    """What a compaction item of this response holds beside its summary."""


def decode(
    body: ResponsesBody,
    earlier: list[Json],
    new: list[Json],
    incoming: Incoming,
    hosted: HostedTools,
) -> Decoded:
    def read(warnings: list[str]) -> Tools:
        declared = enumerate(convert(body.tools, list[Json], "tools"))
        return Tools(((f"tools[{index}]", tool) for index, tool in declared), hosted, warnings)

    warnings = _unhonoured(body, incoming)
    source = "conversation" if body.conversation_id else "previous_response_id"
    history = [(source, item) for item in without_orphans(earlier, warnings)]
    history += ((f"input[{index}]", item) for index, item in enumerate(new))
    tools = repeats.toolbox(incoming.body, read, (Tools, hosted), warnings)
    conversation = InputReplay(history, tools, warnings)
    system = [Text("system", body.instructions)] if body.instructions else []
    items = (*system, *paired(conversation.items, "input"))
    if not conversation.approvals:  # Otherwise the answered calls follow the thought.
        items = answerable(items, "input", warnings)
    if not (items or incoming.warm_up):
        raise invalid("input", "There is nothing to answer.")
    choice, served = tools.choice(body.tool_choice, body.parallel_tool_calls)
    tools.require_some(choice)
    offered, choice, search = tools.own.settle(choice)
    body = _updated(body, history, warnings)
    # Codex and pydantic-ai drop MCP items that they did not ask for. They are still shown them,
    # but the loop has to keep the rounds.
    visible = bool(tools.named) or any(item.get("type") in _MCP_ITEMS for _, item in history)
    logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    truncate = body.truncation == "auto"
    edits = read_edits(body.context_management, truncate, conversation.triggered, warnings)
    request = Request(
        incoming.id,
        body.model,
        items,
        tools=offered,
        tool_choice=choice,
        constraint=body.constraint(_constraint(body.text.format)),
        sampling=body.sampling(
            body.max_output_tokens or body.max_tokens, body.top_logprobs if logprobs else None
        ),
        thinking=replace(
            thinking(body.reasoning.effort, body.thinking_token_budget),
            keep=_KEEPS.get(body.reasoning.context),
        ),
        template_args=body.chat_template_kwargs,
        mcp=Mcp(
            tools.sources(),
            tuple(conversation.approvals.values()),
            body.max_tool_calls,
            visible=visible,
            can_ask=visible or body.store or bool(body.conversation_id),
            choice=served,
            search=search,
            copies=frozenset(tools.web.copies),
            guard=tools.web.guard if tools.web.tools else None,
        ),
        caller=incoming.caller,
        serving=body.serving(incoming),
        edits=edits,
    )
    pack_thoughts = "reasoning.encrypted_content" in body.include
    echo = _echo(body, tools)
    compaction = blank(edits, conversation.items, conversation.restored)
    return Decoded(
        request, echo, tools, body.include_reasoning, pack_thoughts, warnings, compaction
    )


def _updated(
    body: ResponsesBody, history: list[tuple[str, Json]], warnings: list[str]
) -> ResponsesBody:
    """With the settings that the conversation's `configuration_update` items have given."""
    reasoning, text = body.reasoning, body.text
    for path, item in history:
        if item.get("type") != "configuration_update":
            continue
        update = convert(item, _Update, path)
        if effort := convert(update.reasoning or {}, _Reasoning, f"{path}.reasoning").effort:
            reasoning = msgspec.structs.replace(reasoning, effort=effort)
        if update.reasoning and update.reasoning.get("experimental"):
            warnings.append("input: reasoning.experimental is not supported, and was ignored")
        if update.text and update.text.format:
            text = msgspec.structs.replace(text, format=update.text.format)
    if reasoning is body.reasoning and text is body.text:
        return body
    return msgspec.structs.replace(body, reasoning=reasoning, text=text)


def _unhonoured(body: ResponsesBody, incoming: Incoming) -> list[str]:
    if body.n > 1:
        raise invalid("n", "A response has one answer.")
    fields = {key: value for key, value in unused(incoming.body, ResponsesBody).items() if value}
    for key, message in _REFUSED.items():
        if key in fields:
            raise invalid(key, message)
    names = [key[:80] for key in fields if key not in HINTS]
    if body.text.verbosity in ("low", "high"):
        names.append("text.verbosity")
    return [f"not supported, and ignored: {', '.join(names)}"] if names else []


def _constraint(shape: _Format | None) -> Constraint | None:
    if shape is None or shape.type == "text":
        return None
    if shape.type == "json_object":
        return Constraint("json_object", None, "text.format")
    if shape.schema is None:
        raise invalid("text.format.schema", "This field is required.")
    strict = bool(shape.strict)
    return Constraint(
        "json_schema", shape.schema, "text.format", strict, shape.name, shape.description
    )


def _echo(body: ResponsesBody, tools: Tools) -> Json:
    choice = body.tool_choice
    if isinstance(choice, dict):
        choice = {**without_secrets(choice)}
        if choice["type"] == "allowed_tools":
            choice["tools"] = [without_secrets(tool) for tool in choice["tools"]]
    text = {"format": {"type": "text"}} | msgspec.to_builtins(body.text)
    return {
        "model": body.model,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "background": False,
        "tools": tools.echo,
        "tool_choice": choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "max_tool_calls": body.max_tool_calls,
        "max_output_tokens": body.max_output_tokens,
        "top_logprobs": body.top_logprobs,
        "text": text,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "truncation": body.truncation,
        "metadata": body.metadata,
    } | ({"conversation": {"id": body.conversation_id}} if body.conversation_id else {})
