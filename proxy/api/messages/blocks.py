"""Messages' content blocks as a conversation."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from proxy.api.body import convert, invalid
from proxy.api.history import joined, unpack
from proxy.api.messages.tools import Tools
from proxy.api.operation import encode
from proxy.core.items import Call, Item, Result, Role, Text, Thought
from proxy.core.request import Json
from proxy.search.text import found

# Claude Code opens its system prompt with a line that changes from one request to the next, and
# would defeat the prefix cache.
_BILLING = "x-anthropic-billing-header"


class _Thinking(Struct):
    thinking: str
    signature: str | None = None


class _ToolUse(Struct):
    id: str
    name: str
    input: Json


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[Json] | None = None
    is_error: bool | None = None


class _Reference(Struct):
    tool_name: str


class _Found(Struct):
    tool_references: tuple[_Reference, ...] = ()
    error_code: str | None = None
    error_message: str | None = None


class _ToolSearchResult(Struct):
    tool_use_id: str
    content: _Found


class _Source(Struct):
    type: Literal["base64", "url", "text", "content"]
    media_type: str = "application/octet-stream"
    data: str | None = None
    url: str | None = None
    content: str | list[Json] | None = None


class _Attachment(Struct):
    source: _Source
    title: str | None = None
    context: str | None = None


class _SearchResult(Struct):
    title: str
    source: str
    content: list[Json]


def system_items(content: str | list[Json], path: str, tools: Tools) -> list[Item]:
    parts = (
        part.partition("\n")[2] if isinstance(part, str) and part.startswith(_BILLING) else part
        for part in _parts(content, path, tools)
    )
    text, media = joined(filter(None, parts))
    if media:
        raise invalid(path, "A system prompt holds only text.")
    return [Text("system", text)] if text else []


def message_items(role: Role, content: str | list[Json], path: str, tools: Tools) -> list[Item]:
    if role == "system":
        return system_items(content, path, tools)
    if isinstance(content, str):
        return [Text(role, content)]
    items: list[Item] = []
    pieces = (
        piece
        for index, block in enumerate(content)
        for piece in _block(role, block, f"{path}[{index}]", tools)
    )
    for _, run in groupby(pieces, lambda piece: isinstance(piece, str | dict)):
        parts = []
        for piece in run:
            if isinstance(piece, str | dict):
                parts.append(piece)
            else:
                items.append(piece)
        if parts:
            text, media = joined(parts)
            if media and role == "assistant":
                raise invalid(path, "An assistant's message holds no images or files.")
            items.append(Text(role, text, media))
    # A result has to follow its call directly, whatever else the message says.
    return sorted(items, key=lambda item: role == "user" and type(item) is not Result)


def _block(role: Role, block: Json, path: str, tools: Tools) -> Iterator[Item | str | Json]:
    match role, block.get("type"):
        case "assistant", "thinking":
            wire = convert(block, _Thinking, path)
            if thought := wire.thinking or unpack(wire.signature):
                yield Thought(thought)
        case "assistant", "tool_use" | "mcp_tool_use":
            yield _call(convert(block, _ToolUse, path), tools)
        case "assistant", "server_tool_use" if str(block.get("name")).startswith("tool_search_"):
            yield _call(convert(block, _ToolUse, path), tools)
        case _, "tool_search_tool_result":
            search = convert(block, _ToolSearchResult, path)
            error = search.content.error_message or search.content.error_code
            lines = (tools.own.load(each.tool_name) for each in search.content.tool_references)
            yield Result(search.tool_use_id, error or found(lines), bool(error))
        case ("user", "tool_result") | (_, "mcp_tool_result"):
            result = convert(block, _ToolResult, path)
            text, media = joined(_parts(result.content or "", f"{path}.content", tools))
            yield Result(result.tool_use_id, text, bool(result.is_error), media)
        case _:
            yield from _part(block, path, tools)


def _call(use: _ToolUse, tools: Tools) -> Call:
    tools.own.called(use.name)
    return Call(use.id, use.name, encode(use.input).decode())


def _parts(content: str | list[Json], path: str, tools: Tools) -> Iterator[str | Json]:
    if isinstance(content, str):
        yield content
    else:
        for index, block in enumerate(content):
            yield from _part(block, f"{path}[{index}]", tools)


def _part(block: Json, path: str, tools: Tools) -> Iterator[str | Json]:
    """A block as text and Chat Completions parts."""
    match kind := convert(block.get("type"), str, f"{path}.type"):
        case "text":
            yield convert(block.get("text"), str, f"{path}.text")
        case "image":
            url = _url(convert(block, _Attachment, path).source, f"{path}.source")
            yield {"type": "image_url", "image_url": {"url": url}}
        case "document":
            yield from _document(convert(block, _Attachment, path), f"{path}.source", tools)
        case "search_result":
            hit = convert(block, _SearchResult, path)
            yield f"{hit.title} ({hit.source})"
            yield from _parts(hit.content, f"{path}.content", tools)
        case "tool_reference":
            yield tools.own.load(convert(block, _Reference, path).tool_name)
        case "tool_addition" | "tool_removal":
            yield from filter(None, [tools.change(block, path)])
        case "mcp_tool_listing":
            pass
        case "redacted_thinking" | "server_tool_use":
            tools.warnings.append(f"messages: {kind} blocks were left out")
        case _ if kind.endswith("_tool_result"):
            tools.warnings.append(f"messages: {kind[:80]} blocks were left out")
        case _:
            raise invalid(f"{path}.type", f"A block of type {kind[:80]!r} is not supported here.")


def _document(wire: _Attachment, path: str, tools: Tools) -> Iterator[str | Json]:
    source = wire.source
    yield from filter(None, (wire.title, wire.context))
    if source.type == "text":
        yield convert(source.data, str, f"{path}.data")
    elif source.type == "content":
        yield from _parts(source.content or "", f"{path}.content", tools)
    elif source.type == "base64":
        file = {"file_data": _url(source, path), "filename": wire.title or "document.pdf"}
        yield {"type": "file", "file": file}
    else:
        raise invalid(f"{path}.type", "A document is not fetched. Send its content.")


def _url(source: _Source, path: str) -> str:
    if source.type == "url":
        return convert(source.url, str, f"{path}.url")
    return f"data:{source.media_type};base64,{convert(source.data, str, f'{path}.data')}"
