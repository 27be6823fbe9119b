"""Chat Completions messages as a conversation."""

from typing import Literal

from msgspec import Struct

from proxy.api import custom
from proxy.api.body import convert, invalid
from proxy.api.chat.activity import without_activity
from proxy.api.history import joined, unpack
from proxy.api.operation import encode
from proxy.core.items import Call, Item, Media, Result, Text, Thought
from proxy.core.request import Json

_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")


class _CalledFunction(Struct):
    name: str
    arguments: str | Json | None = None


class _CalledCustom(Struct):
    name: str
    input: str


class _ToolCall(Struct):
    id: str
    function: _CalledFunction | None = None
    custom: _CalledCustom | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None


class _Passage(Struct):
    text: str


def conversation(messages: list[Message], warnings: list[str]) -> tuple[Item, ...]:
    items: list[Item] = []
    for index, message in enumerate(messages):
        role, content = message.role, message.content
        if isinstance(content, list):
            text, media, thought = _parts(role, content, f"messages[{index}]", warnings)
        else:
            text, media, thought = _said(role, content or ""), (), ""
        if role == "assistant":
            # A client that sends both the field and the parts repeats one thought.
            thought = message.reasoning_content or message.reasoning or thought
            if thought := thought and without_activity(thought):
                items.append(Thought(thought))
            if text or media or not (message.tool_calls or thought):
                items.append(Text(role, text or message.refusal or "", media, message.name))
            for at, call in enumerate(message.tool_calls or ()):
                items.append(_call(call, f"messages[{index}].tool_calls[{at}]"))
        elif role == "tool":
            if message.tool_call_id is None:
                raise invalid(f"messages[{index}].tool_call_id", "This field is required.")
            items.append(Result(message.tool_call_id, text, False, media))
        elif content is None:
            raise invalid(f"messages[{index}].content", "This field is required.")
        elif message.tool_calls:
            raise invalid(f"messages[{index}].tool_calls", "Only the assistant makes calls.")
        else:
            items.append(Text(role, text, media, message.name))
    return tuple(items)


def _parts(
    role: str, content: list[Json], path: str, warnings: list[str]
) -> tuple[str, tuple[Media, ...], str]:
    """A message's text, attachments and thought."""
    thoughts, parts = [], []
    for index, part in enumerate(content):
        place = f"{path}.content[{index}]"
        if role == "assistant" and part.get("type") in _THOUGHTS:
            thoughts.append(_thought(part, place, warnings))
        else:
            parts.append(_part(part, place))
    text, media = joined(_said(role, x) if isinstance(x, str) else x for x in parts)
    return text, media, "\n".join(filter(None, thoughts))


def _said(role: str, text: str) -> str:
    return without_activity(text) if role == "assistant" else text


def _part(part: Json, path: str) -> str | Media:
    kind = convert(part.get("type"), str, f"{path}.type")
    if kind in ("text", "refusal"):
        return convert(part.get(kind), str, f"{path}.{kind}")
    return Media(0, part)


def _thought(part: Json, path: str, warnings: list[str]) -> str:
    """The thought is under the part's type or `text`, as a string or as a list of text parts."""
    if (kind := part["type"]) == "redacted_thinking":
        warnings.append(f"messages: {kind} parts were left out")
        return ""
    key = "text" if "text" in part and kind not in part else kind
    if isinstance(value := part.get(key), list):
        return "".join(each.text for each in convert(value, list[_Passage], f"{path}.{key}"))
    return convert(value, str, f"{path}.{key}") or unpack(str(part.get("signature")))


def _call(call: _ToolCall, path: str) -> Call:
    if call.custom:
        return Call(call.id, call.custom.name, custom.arguments(call.custom.input))
    if call.function is None:
        raise invalid(f"{path}.function", "This field is required.")
    arguments = call.function.arguments or "{}"
    written = arguments if isinstance(arguments, str) else encode(arguments).decode()
    return Call(call.id, call.function.name, written)
