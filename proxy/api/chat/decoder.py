"""A Chat Completions body as a `Request`."""

from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from proxy.api.body import convert, invalid, unused
from proxy.api.history import joined
from proxy.api.openai import Effort, harmless, mcp_source, thinking
from proxy.api.operation import Incoming, encode
from proxy.api.sampling import Alternatives, Count, SharedBody
from proxy.core.items import Call, Item, Media, Result, Text, Thought
from proxy.core.request import Json, Mcp, McpSource, Request, Tool, ToolChoice


class _CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class _ToolCall(Struct):
    id: str
    function: _CalledFunction


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None


class _FunctionTool(Struct):
    function: Tool


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_FunctionTool]


class _ChoiceObject(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Tool | None = None
    allowed_tools: _AllowedTools | None = None


class ChatBody(SharedBody, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    tools: tuple[Json, ...] = ()
    tool_choice: Literal["none", "auto", "required"] | _ChoiceObject = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    chat_template_kwargs: Json = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


def decode(body: ChatBody, incoming: Incoming) -> Request:
    extra = unused(incoming.body, ChatBody)
    for old, new in ("functions", "tools"), ("function_call", "tool_choice"):
        if old in extra:
            raise invalid(old, f"This older field is not supported; use {new}.")
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")
    if body.continue_final_message and body.messages[-1].role != "assistant":
        raise invalid("continue_final_message", "The last message must be the assistant's.")
    if body.add_generation_prompt == body.continue_final_message:
        raise invalid("add_generation_prompt", "It must be the opposite of continue_final_message.")
    tools, sources = _tools(body.tools)
    return Request(
        incoming.id,
        body.model,
        items=tuple(
            item
            for index, message in enumerate(body.messages)
            for item in _items(message, f"messages[{index}]")
        ),
        tools=tools,
        tool_choice=_tool_choice(body),
        constraint=body.constraint(),
        sampling=body.sampling(
            body.max_completion_tokens or body.max_tokens,
            body.top_logprobs if body.logprobs else None,
        ),
        n=body.n,
        thinking=thinking(body.reasoning_effort, body.separate_reasoning),
        prefill=body.continue_final_message,
        template_args=body.chat_template_kwargs,
        mcp=Mcp(sources),
        caller=incoming.caller,
        extra=extra,
        harmless=harmless(extra),
    )


def _items(message: _Message, path: str) -> Iterator[Item]:
    text, media = _content(message.content or "", path)
    if message.role == "tool":
        if message.tool_call_id is None:
            raise invalid(f"{path}.tool_call_id", "This field is required.")
        yield Result(message.tool_call_id, text, media=media)
    elif message.role != "assistant":
        if message.content is None:
            raise invalid(f"{path}.content", "This field is required.")
        if message.tool_calls:
            raise invalid(f"{path}.tool_calls", "Only the assistant makes calls.")
        yield Text(message.role, text, media, message.name)
    else:
        if media:
            raise invalid(f"{path}.content", "An assistant's message holds only text.")
        if thought := message.reasoning_content or message.reasoning:
            yield Thought(thought)
        if text or not (message.tool_calls or thought):
            yield Text("assistant", text or message.refusal or "", name=message.name)
        for call in message.tool_calls or ():
            arguments = call.function.arguments or "{}"
            written = arguments if isinstance(arguments, str) else encode(arguments).decode()
            yield Call(call.id, call.function.name, written)


def _content(content: str | list[Json], path: str) -> tuple[str, tuple[Media, ...]]:
    if isinstance(content, str):
        return content, ()
    return joined(_part(part, f"{path}.content[{index}]") for index, part in enumerate(content))


def _part(part: Json, path: str) -> str | Json:
    kind = convert(part.get("type"), str, f"{path}.type")
    return convert(part.get(kind), str, f"{path}.{kind}") if kind in ("text", "refusal") else part


def _tools(wire: tuple[Json, ...]) -> tuple[tuple[Tool, ...], tuple[McpSource, ...]]:
    tools, sources = [], []
    for index, tool in enumerate(wire):
        match tool.get("type", "function"):
            case "function":
                tools.append(convert(tool, _FunctionTool, f"tools[{index}]").function)
            case "mcp":
                sources.append(mcp_source(tool, f"tools[{index}]"))
            case _:
                raise invalid(f"tools[{index}].type", "Use function or mcp.")
    return tuple(tools), tuple(sources)


def _tool_choice(body: ChatBody) -> ToolChoice:
    choice = body.tool_choice
    if isinstance(choice, str):
        return ToolChoice(choice, None, body.parallel_tool_calls)
    if choice.type == "function" and choice.function:
        after = ToolChoice(parallel=body.parallel_tool_calls)
        return ToolChoice("required", (choice.function.name,), parallel=False, after=after)
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        names = tuple(tool.function.name for tool in allowed.tools)
        return ToolChoice(allowed.mode, names, body.parallel_tool_calls)
    raise invalid(f"tool_choice.{choice.type}", "This field is required.")
