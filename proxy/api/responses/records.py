"""Stored responses.

A record is JSON in wire shapes: `{"version": 2, "response": {...}, "input": [...]}`. Its history is
the items in its links, each a JSON list, and then `input`. A response shares the links of the one
that it continues, so a turn stores only what it adds, and a chain stays whole without its early
records. Version 1 had no links. Nothing stored holds an MCP tool's address or credentials.

An output item's id is `<prefix>_<response's hex>_<index>`, so a reference to it names its record.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from proxy.api.body import convert, invalid, note_weight, parse_stored, values_in
from proxy.api.operation import encode
from proxy.api.piecewise import Piecewise
from proxy.api.responses import actions
from proxy.api.responses.tools import without_secrets
from proxy.config.server import Limits
from proxy.core.aside import aside
from proxy.core.errors import InvalidRequest, NotFound, ProxyError, Unavailable
from proxy.core.request import Caller, Json
from proxy.store import Store
from proxy.store.database import Link

_VERSION = 2
_INLINE = 1024
"""Bytes of input that stay in the record, since a link would cost more than it saves."""
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


class Record(Struct):
    version: int
    response: Json
    input: list[Json]


@dataclass(frozen=True, slots=True)
class Past:
    """The stored items that a request goes on from."""

    items: list[Json] = field(default_factory=list)
    linked: int = 0
    """How many of them are in the chain that ends at `tip`."""
    tip: str | None = None
    size: int = 0


class StoredResponses:
    takes_unstored = False
    """Whether `save` is also for a response that must not reach the store."""

    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits

    async def save(self, caller: Caller, past: Past, history: list[Json], response: Json) -> None:
        shares = past.tip is not None and history[: past.linked] == past.items[: past.linked]
        try:
            # The links may have gone since they were read, or be those of a key without a name.
            if not (shares and await self._put(caller, past.tip, history[past.linked :], response)):
                await self._put(caller, None, history, response)
        except Unavailable as error:
            message = f"{error.message} Send store: false to do without the store."
            raise Unavailable(message, code=error.code) from None

    async def _put(self, caller: Caller, base: str | None, new: list[Json], response: Json) -> bool:
        added, links = await aside(encode, [kept(item) for item in new]), []
        if len(added) > _INLINE:
            added, links = b"[]", [added]
        record = {"version": _VERSION, "response": response, "input": msgspec.Raw(added)}
        key, data = response["id"], await aside(encode, record)
        return await self._store.put_chain(caller.id, "response", key, data, links, base=base)

    async def load(self, caller: Caller, key: str, param: str | None = None) -> Record:
        """The record alone, whose `input` is only the end of its history."""
        valid = _RESPONSE_ID.fullmatch(key)
        data = await self._store.get(caller.id, "response", key) if valid else None
        if data is None:
            raise _missing(key, param)
        return await _decoded(key, data)

    async def load_whole(self, caller: Caller, key: str) -> Record:
        record, links = await self._load_chain(caller, key)
        return Record(record.version, record.response, await items_in(links) + record.input)

    async def past(self, caller: Caller, previous: str | None) -> Past:
        """The items that the response `previous` ended with."""
        if previous is None:
            return Past()
        record, links = await self._load_chain(caller, previous, "previous_response_id")
        rest = record.input + output_of(record.response)
        size = measure([encode(rest), *(link.value for link in links)], self._limits)
        linked = await items_in(links)
        return Past(linked + rest, len(linked), links[-1].name if links else None, size)

    async def _load_chain(
        self, caller: Caller, key: str, param: str | None = None
    ) -> tuple[Record, list[Link]]:
        valid = _RESPONSE_ID.fullmatch(key)
        found = await self._store.get_chain(caller.id, "response", key) if valid else None
        if found is None:
            raise _missing(key, param)
        return await _decoded(key, found[1].value), found[1].links

    async def delete(self, caller: Caller, key: str) -> None:
        if not (_RESPONSE_ID.fullmatch(key) and await self._store.take(caller.id, "response", key)):
            raise _missing(key)

    async def resolve(self, caller: Caller, items: list[Json], size: int, path: str) -> list[Json]:
        """`items` with their references resolved. They follow `size` bytes of history."""
        items = list(items)
        for key, places in _references(items, path).items():
            record = await self.load(caller, key, f"{path}[{places[0]}].id")
            known = {item["id"]: item for item in output_of(record.response)}
            for place in places:
                if (item := known.get(items[place]["id"])) is None:
                    raise invalid(f"{path}[{place}].id", f"Response {key} has no such item.")
                items[place] = item
                size = measure([encode(item)], self._limits, size)
        return items


async def _decoded(key: str, data: bytes) -> Record:
    note_weight(data)
    try:
        record = msgspec.convert(await aside(Piecewise("logprobs").decode, data), Record)
    except msgspec.DecodeError:
        record = None
    if record is None or record.version not in (1, _VERSION):
        raise unreadable(f"Response {key}")
    return record


def unreadable(what: str) -> ProxyError:
    message = f"{what} is stored in a format that this version cannot read."
    return ProxyError(message, code="unreadable_record")


async def items_in(links: Sequence[Link]) -> list[Json]:
    return await parse_stored(*(link.value for link in links))


def output_of(response: Json) -> list[Json]:
    """As a history has it. Logprobs would soon take that beyond its limits."""

    def unscored(part: Json) -> Json:
        return part | {"logprobs": []} if part.get("logprobs") else part

    return [
        item | {"content": [*map(unscored, item["content"])]} if item["type"] == "message" else item
        for item in response["output"]
    ]


def measure(parts: Sequence[bytes], limits: Limits, before: int = 0) -> int:
    """The size of a history's JSON. It is decoded at every turn, so it has a body's limits."""
    size = before + sum(map(len, parts))
    if size > limits.body_mb * 2**20:
        raise too_long("body_mb")
    if size > limits.values and sum(map(values_in, parts)) > limits.values:
        raise too_long("values")
    return size


def too_long(key: str) -> InvalidRequest:
    message = f"The stored conversation is larger than limits.{key}. Start a new one."
    return InvalidRequest(message, param="items", code="limit_exceeded")


def _references(items: list[Json], path: str) -> dict[str, list[int]]:
    """The places of the references in `items`, by the response that they point into."""
    answered = {
        str(item["approval_request_id"])
        for item in items
        if "approve" in item and "approval_request_id" in item
    }
    places = defaultdict(list)
    for place, item in enumerate(items):
        if kind_of(item) != "item_reference":
            continue
        target = convert(item.get("id"), str, f"{path}[{place}].id")
        if match := _ITEM_ID.fullmatch(target):
            places[f"resp_{match[1]}"].append(place)
        elif target not in answered:  # The MCP loop keeps the call that an approval is for.
            raise invalid(f"{path}[{place}].id", "It is not the id of a stored output item.")
    return places


def without_orphans(items: list[Json], warnings: list[str]) -> Iterator[Json]:
    """A conversation can lose a call and keep its result, which must not end it."""
    calls: set[str] = set()
    for item in items:
        if isinstance(key := item.get("call_id") or item.get("id"), str):
            if not str(item.get("type")).endswith("_call_output"):
                calls.update((key, str(item.get("id"))))  # `local_shell` may answer by either.
            elif key not in calls:
                warnings.append("conversation: a result without its call was left out")
                continue
        yield item


def kind_of(item: Json) -> object:
    """Messages and references may leave their type out."""
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


def kept(item: Json) -> Json:
    """Without the MCP servers that an item declares, since they may hold secrets."""
    kind, tools = item.get("type"), item.get("tools")
    if kind == "tool_search_output" and item.get("execution") != "client":
        return item | {"tools": [without_secrets(tool) for tool in item["tools"]]}
    if kind == "configuration_update" and isinstance(tools, dict):
        lists = {
            key: tools[key] for key in ("add", "remove", "replace") if tools.get(key) is not None
        }
        return item | {"tools": {key: [*filter(None, map(_entry, x))] for key, x in lists.items()}}
    if isinstance(tools, list) and kind != "mcp_list_tools":
        return item | {"tools": [tool for tool in tools if _is_own(tool)]}
    return item


def _is_own(tool: object) -> bool:
    own = ("function", "custom", "namespace", "tool_search")
    return isinstance(tool, dict) and (tool.get("type") in own or actions.is_local(tool))


def _entry(entry: Json) -> Json | None:
    if entry.get("definition"):
        return {"definition": entry["definition"]} if _is_own(entry["definition"]) else None
    return {"reference": without_secrets(entry["reference"])} if entry.get("reference") else None


def listed(record: Record) -> list[Json]:
    """The input in full, each item with an id of its own."""
    items: dict[str, Json] = {}
    for index, item in enumerate(record.input):
        if kind_of(item) == "item_reference":
            continue
        if not isinstance(key := item.get("id"), str) or not key or key in items:
            key = f"item_{record.response['id'].removeprefix('resp_')}_in{index}"
        items[key] = in_full(item) | {"id": key}
    return list(items.values())


def in_full(item: Json) -> Json:
    """The form that listing has: typed, with a status, and with its content in parts."""
    full = item | {"type": kind_of(item), "status": item.get("status") or "completed"}
    if full["type"] == "message":
        full["content"] = _full_content(item["role"], item["content"])
    return full


def _full_content(role: str, content: str | list[Json]) -> list[Json]:
    text: Json = {"type": "input_text"}
    if role == "assistant":
        text = {"type": "output_text", "annotations": []}
    parts = [{"text": content}] if isinstance(content, str) else content
    return [
        {"detail": "auto"} | part
        if part.get("type") == "input_image"
        else (part | text if "text" in part else part)
        for part in parts
    ]


def _missing(key: str, param: str | None = None) -> ProxyError:
    message = f"There is no response {key[:80]!r}. It was not stored, was deleted or has expired."
    if param == "previous_response_id":
        return InvalidRequest(message, param=param, code="previous_response_not_found")
    return NotFound(message, param=param)
