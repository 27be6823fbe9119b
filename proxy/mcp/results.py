"""A tool's result as the text that the model is shown. Importing this takes seconds."""

import re
from contextlib import suppress
from typing import Any

import mcp_types as types
import msgspec

from proxy.core.request import Json
from proxy.mcp.tools import Outcome, Picture

_BRACKETED = re.compile(r"[^{]*+(\{.*\})", re.DOTALL), re.compile(r"[^[]*+(\[.*\])", re.DOTALL)
_MAX_PARSED_CHARS = 2**19
_IMAGE = re.compile(r"image/[a-z0-9.+-]{1,40}")


def flatten(result: Json) -> Json:
    """A result, not yet validated, with its `structuredContent` as one more text if that is news.

    The SDK would copy it value by value.
    """
    rest = dict(result)
    structured, blocks = rest.pop("structuredContent", None), rest.get("content", [])
    if structured is None or not isinstance(blocks, list):
        return rest
    texts = [text for block in blocks if isinstance(text := _text(block), str)]
    if any(texts) and _carried(structured, texts):
        return rest
    added = {"type": "text", "text": msgspec.json.encode(structured).decode()}
    return rest | {"content": [*blocks, added]}


def render(result: types.CallToolResult) -> Outcome:
    blocks = [*map(_describe, result.content)]
    text = "\n".join(filter(None, (x if isinstance(x, str) else x.label for x in blocks)))
    pictures = tuple(block for block in blocks if isinstance(block, Picture))
    return Outcome(text, "tool_error" if result.is_error else None, pictures)


def _text(block: object) -> object:
    return isinstance(block, dict) and block.get("type") == "text" and block.get("text")


def _carried(value: Any, texts: list[str]) -> bool:
    """Servers' SDKs wrap a plain value under one key, and write a list as a block for each item."""
    values = [value, *value.values()] if isinstance(value, dict) and len(value) == 1 else [value]
    if {each.strip() for each in values if isinstance(each, str)} & {x.strip() for x in texts}:
        return True
    if sum(map(len, texts)) > _MAX_PARSED_CHARS:  # Parsing them would hold up other requests.
        return False
    if any(_spells(text, each) for each in values for text in texts):
        return True
    items = values[-1]
    return isinstance(items, list) and len(items) == len(texts) and all(map(_is, texts, items))


def _is(text: str, value: Any) -> bool:
    return (isinstance(value, str) and text.strip() == value.strip()) or _spells(text, value)


def _spells(text: str, value: Any) -> bool:
    """Whether the text is the value as JSON, perhaps with words or a fence around it."""
    if isinstance(value, dict | list) and (found := _BRACKETED[type(value) is list].match(text)):
        text = found[1]
    with suppress(ValueError, RecursionError):
        return bool(msgspec.json.decode(text) == value)
    return False


def _describe(block: types.ContentBlock) -> str | Picture:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[link to {block.name}: {block.uri}]"
    if not isinstance(block, types.EmbeddedResource):
        return _binary(block.type, block.mime_type, block.data)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return f"[resource {resource.uri}]\n{resource.text}"
    return _binary(f"resource {resource.uri}", resource.mime_type, resource.blob)


def _binary(what: str, media_type: str | None, base64: str) -> str | Picture:
    size = len(base64) * 3 // 4 - base64[-2:].count("=")
    label = f"[{what}: {media_type or 'binary data'}, {size} bytes, not shown]"
    image = _IMAGE.match((media_type or "").lower())
    return Picture(label, image[0], size, base64) if image and base64.isascii() else label
