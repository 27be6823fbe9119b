"""What the APIs share in reading a conversation that a client sends back."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace

from proxy.api.body import invalid
from proxy.app.attachments.conversation import check_count
from proxy.core.items import Call, Item, Media, Result, Text, Thought, is_assistants

_PACKED = "thought.v1."
_ATTACHED = ContextVar("attached", default=0)
"""The request's attachments so far. Reading all of far too many would take hundreds of MB."""
NOT_FETCHED = "only its id or address was sent, and this server keeps and fetches no files"


def joined(parts: Iterable[str | Media]) -> tuple[str, tuple[Media, ...]]:
    """Join texts by a newline, and note where the attachments among them belong."""
    texts: list[str] = []
    media, length = [], 0
    for part in parts:
        if isinstance(part, str):
            texts.append("\n" + part if texts else part)
            length += len(texts[-1])
        else:
            _ATTACHED.set(count := _ATTACHED.get() + 1)
            check_count(count)
            media.append(replace(part, at=length))
    return "".join(texts), tuple(media)


def unknown(kind: str, path: str) -> Media:
    return Media(0, {"type": kind}, f"{path}.type", f"its type {kind[:80]!r} is not supported here")


def paired(items: Iterable[Item], param: str) -> Iterator[Item]:
    """Put a turn's results after all of its calls, and in their order.

    These APIs match them by id and write an MCP result right after its call, but most templates
    match them by position.
    """
    waiting: dict[str, int] = {}
    results: dict[int, Result] = {}
    earlier: set[str] = set()
    for place, item in enumerate(items):
        if isinstance(item, Result) and item.call_id in waiting:
            results[waiting.pop(item.call_id)] = item
            continue
        if isinstance(item, Result) and item.call_id not in earlier:
            raise invalid(param, f"No tool call comes before the result for {item.call_id[:80]!r}.")
        if not (waiting and is_assistants(item)):
            yield from (results.pop(key) for key in sorted(results))
            waiting.clear()
        if isinstance(item, Call):
            waiting[item.id] = place
            earlier.add(item.id)
        yield item
    yield from (results[key] for key in sorted(results))


def answerable(items: tuple[Item, ...], param: str, warnings: list[str]) -> tuple[Item, ...]:
    """Without a last thought that led to nothing, which a template would close as an empty turn."""
    if not (items and is_assistants(items[-1])):
        return items
    end = len(items)
    while end and (type(items[end - 1]) is Thought or items[end - 1] == Text("assistant", "")):
        end -= 1
    if not any(type(item) is Thought for item in items[end:]):
        return items
    warnings.append(f"{param}: the thought at the end led to no answer, and was left out")
    return items[:end]


def pack(thought: str) -> str:
    """A thought as the opaque text that clients hand back. It is encoded, not encrypted."""
    return _PACKED + base64.b64encode(thought.encode()).decode()


def unpack(opaque: str | None) -> str:
    """The thought that `pack` wrote. Another vendor's gives nothing."""
    if opaque and opaque.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(opaque.removeprefix(_PACKED)).decode()
    return ""
