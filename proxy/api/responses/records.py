"""Stored responses.

A record is JSON in wire shapes: `{"version": 1, "response": {...}, "input": [...]}`. Its input is
the whole conversation so far, so continuing takes one read, and deleting or expiring an ancestor
breaks nothing. A record holds no MCP tool's address or credentials.

An output item's id is `<prefix>_<response's hex>_<index>`, so a reference to it names its record.
"""

import re
from collections import defaultdict

import msgspec
from msgspec import Struct

from proxy.api.body import convert, invalid
from proxy.api.operation import encode
from proxy.api.responses.tools import without_secrets
from proxy.config.server import Limits
from proxy.core.errors import InvalidRequest, NotFound, ProxyError, Unavailable
from proxy.core.request import Caller, Json
from proxy.store import Store

_VERSION = 1
_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_\d+")


class Record(Struct):
    version: int
    response: Json
    input: list[Json]


class StoredResponses:
    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._max_bytes = limits.body_mb * 2**20

    async def save(self, caller: Caller, history: list[Json], response: Json) -> None:
        data = encode(Record(_VERSION, response, [_kept(item) for item in history]))
        try:
            await self._store.put(caller.id, "response", response["id"], data)
        except Unavailable as error:
            message = f"{error.message} Send store: false to do without the store."
            raise Unavailable(message, code=error.code) from None

    async def load(self, caller: Caller, key: str, param: str | None = None) -> Record:
        valid = _RESPONSE_ID.fullmatch(key)
        data = await self._store.get(caller.id, "response", key) if valid else None
        if data is None:
            raise _missing(key, param)
        try:
            record = msgspec.json.decode(data, type=Record)
        except msgspec.DecodeError:
            record = None
        if record is None or record.version != _VERSION:
            message = f"Response {key} is stored in a format that this version cannot read."
            raise ProxyError(message, code="unreadable_record")
        return record

    async def delete(self, caller: Caller, key: str) -> None:
        if not (_RESPONSE_ID.fullmatch(key) and await self._store.take(caller.id, "response", key)):
            raise _missing(key)

    async def gather(
        self, caller: Caller, previous: str | None, items: list[Json]
    ) -> tuple[list[Json], list[Json]]:
        """The items that `previous` ended with, and `items` with their references resolved."""
        earlier: list[Json] = []
        size = 0
        if previous is not None:
            record = await self.load(caller, previous, "previous_response_id")
            earlier = record.input + record.response["output"]
            size = self._bounded(len(encode(earlier)))
        items = list(items)
        for key, places in _references(items).items():
            record = await self.load(caller, key, f"input[{places[0]}].id")
            known = {item["id"]: item for item in record.response["output"]}
            for place in places:
                if (item := known.get(items[place]["id"])) is None:
                    raise invalid(f"input[{place}].id", f"Response {key} has no such item.")
                items[place] = item
                size = self._bounded(size + len(encode(item)))
        return earlier, items

    def _bounded(self, size: int) -> int:
        if size > self._max_bytes:
            message = "The stored conversation is larger than limits.body_mb. Start a new one."
            raise InvalidRequest(message, param="items", code="limit_exceeded")
        return size


def _references(items: list[Json]) -> dict[str, list[int]]:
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
        target = convert(item.get("id"), str, f"input[{place}].id")
        if match := _ITEM_ID.fullmatch(target):
            places[f"resp_{match[1]}"].append(place)
        elif target not in answered:  # The MCP loop keeps the call that an approval is for.
            raise invalid(f"input[{place}].id", "It is not the id of a stored output item.")
    return places


def kind_of(item: Json) -> object:
    """Messages and references may leave their type out."""
    return item.get("type") or ("item_reference" if item.keys() <= {"id", "type"} else "message")


def _kept(item: Json) -> Json:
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
    return isinstance(tool, dict) and tool.get("type") in own


def _entry(entry: Json) -> Json | None:
    if entry.get("definition"):
        return {"definition": entry["definition"]} if _is_own(entry["definition"]) else None
    return {"reference": without_secrets(entry["reference"])} if entry.get("reference") else None


def listed(record: Record) -> list[Json]:
    """The input in the full form that listing has: typed, with a status and an id of its own."""
    items: dict[str, Json] = {}
    for index, item in enumerate(record.input):
        kind, key = kind_of(item), item.get("id")
        if kind == "item_reference":
            continue
        if not isinstance(key, str) or not key or key in items:
            key = f"item_{record.response['id'].removeprefix('resp_')}_in{index}"
        items[key] = item | {"id": key, "type": kind, "status": item.get("status") or "completed"}
        if kind == "message":
            items[key]["content"] = _full_content(item["role"], item["content"])
    return list(items.values())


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
