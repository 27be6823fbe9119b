"""A tool's result as the text that the model is shown. Importing this takes seconds."""

import re
from contextlib import suppress
from typing import Any

import mcp_types as types
import msgspec

_BRACKETED = re.compile(r"[^{]*+(\{.*\})", re.DOTALL), re.compile(r"[^[]*+(\[.*\])", re.DOTALL)


def render(result: types.CallToolResult) -> str:
    parts = [_describe(block) for block in result.content]
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    structured = result.structured_content
    if structured is not None and not (any(texts) and _carried(structured, texts)):
        parts.append(msgspec.json.encode(structured).decode())
    return "\n".join(filter(None, parts))


def _carried(value: Any, texts: list[str]) -> bool:
    """Servers' SDKs wrap a plain value under one key, and write a list as a block for each item."""
    values = [value, *value.values()] if isinstance(value, dict) and len(value) == 1 else [value]
    if any(_spells(text, each) for each in values for text in texts):
        return True
    items = values[-1]
    return isinstance(items, list) and len(items) == len(texts) and all(map(_spells, texts, items))


def _spells(text: str, value: Any) -> bool:
    """Whether the text is the value, or holds it as JSON with words or a fence around it."""
    if isinstance(value, str) and text.strip() == value.strip():
        return True
    if isinstance(value, dict | list) and (found := _BRACKETED[type(value) is list].match(text)):
        text = found[1]
    with suppress(ValueError, RecursionError):
        return bool(msgspec.json.decode(text) == value)
    return False


def _describe(block: types.ContentBlock) -> str:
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


def _binary(what: str, media_type: str | None, base64: str) -> str:
    size = len(base64) * 3 // 4 - base64[-2:].count("=")
    return f"[{what}: {media_type or 'binary data'}, {size} bytes, not shown]"
