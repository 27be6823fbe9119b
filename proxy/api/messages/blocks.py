"""Messages' content blocks as a conversation."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, cast

from msgspec import Struct

from proxy.api.body import convert
from proxy.api.history import NOT_FETCHED, joined, unknown, unpack
from proxy.api.messages.edits import read_summary
from proxy.api.messages.tools import Tools
from proxy.api.messages.web import read_result
from proxy.api.operation import encode
from proxy.api.web import FETCH, SEARCH
from proxy.core.items import Call, Item, Media, Result, Role, Text, Thought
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
    type: Literal["base64", "url", "text", "content", "file"]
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
    return [Text("system", text, media)] if text or media else []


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
    for are_parts, run in groupby(pieces, lambda piece: isinstance(piece, str | Media)):
        if are_parts:
            items.append(Text(role, *joined(cast("Iterator[str | Media]", run))))
        else:
            items += cast("Iterator[Item]", run)
    # A result has to follow its call directly, whatever else the message says.
    return sorted(items, key=lambda item: role == "user" and type(item) is not Result)


def _block(role: Role, block: Json, path: str, tools: Tools) -> Iterator[Item | str | Media]:
    match role, block.get("type"):
        case "assistant", "thinking":
            wire = convert(block, _Thinking, path)
            if thought := wire.thinking or unpack(wire.signature):
                yield Thought(thought)
        case "assistant", "tool_use" | "mcp_tool_use":
            yield _call(convert(block, _ToolUse, path), tools)
        case "assistant", "server_tool_use" if str(block.get("name")).startswith("tool_search_"):
            yield _call(convert(block, _ToolUse, path), tools)
        case "assistant", "server_tool_use" if block.get("name") in (SEARCH, FETCH):
            call = _call(convert(block, _ToolUse, path), tools)
            tools.web.copies.add(call.id)
            yield call
        case "assistant", "web_search_tool_result" | "web_fetch_tool_result":
            outcome = read_result(block, path, tools.written)
            tools.web.copies.add(outcome.call_id)
            yield outcome
        case _, "compaction":
            yield from read_summary(block, path, tools)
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


def _parts(content: str | list[Json], path: str, tools: Tools) -> Iterator[str | Media]:
    if isinstance(content, str):
        yield content
    else:
        for index, block in enumerate(content):
            yield from _part(block, f"{path}[{index}]", tools)


def _part(block: Json, path: str, tools: Tools) -> Iterator[str | Media]:
    """A block as text and attachments."""
    match kind := convert(block.get("type"), str, f"{path}.type"):
        case "text":
            yield convert(block.get("text"), str, f"{path}.text")
        case "image":
            yield _image(convert(block, _Attachment, path).source, path)
        case "document":
            yield from _document(convert(block, _Attachment, path), path, tools)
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
            yield unknown(kind, path)


def _image(source: _Source, path: str) -> Media:
    if source.type == "file":
        return Media(0, {"type": "image_url"}, _dotted(path, "image"), NOT_FETCHED)
    part: Json = {"type": "image_url", "image_url": {"url": _url(source, f"{path}.source")}}
    return Media(0, part, _dotted(path, "image"))


def _dotted(path: str, kind: str) -> str:
    """A block's place as Claude Code reads it in an error, to take that block out."""
    return f"{path.replace('[', '.').replace(']', '')}.{kind}"


def _document(wire: _Attachment, path: str, tools: Tools) -> Iterator[str | Media]:
    source, place, path = wire.source, _dotted(path, "document"), f"{path}.source"
    yield from filter(None, (wire.title, wire.context))
    if source.type == "text":
        yield convert(source.data, str, f"{path}.data")
    elif source.type == "content":
        yield from _parts(source.content or "", f"{path}.content", tools)
    elif source.type == "base64":
        file = {"file_data": _url(source, path), "filename": wire.title or "document.pdf"}
        yield Media(0, {"type": "file", "file": file}, place)
    else:
        yield Media(0, {"type": "file"}, place, NOT_FETCHED)


def _url(source: _Source, path: str) -> str:
    if source.type == "url":
        return convert(source.url, str, f"{path}.url")
    return f"data:{source.media_type};base64,{convert(source.data, str, f'{path}.data')}"
