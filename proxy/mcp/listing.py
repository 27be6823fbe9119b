"""A server's listing, judged tool by tool. Importing this takes seconds.

The SDK validates a page whole, so one bad entry would take all of its server's tools away. Each
such entry is swapped for a valid one that only says what was wrong. The SDK also copies and walks
all schemas of a page in one go, so it is shown only the part that it needs, and the whole passes
through it as text.
"""

import asyncio

import mcp_types as types
import msgspec
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from proxy.core.request import Json, Tool
from proxy.mcp.bounds import measure
from proxy.mcp.intake import MAX_NESTING, MAX_VALUES
from proxy.mcp.tools import LinkFailed, Listed

_USED = ("name", "description", "inputSchema", "annotations")
"""The other fields are dropped, so that a fault in them costs nothing."""
_MAX_TOOLS = 2000
_MAX_BYTES = 16 * 2**20
_MAX_TOOL_BYTES = 2**20
_MAX_TOOL_VALUES = 20_000
_TOO_MANY = f"it lists more than {_MAX_TOOLS} tools"


class Listing:
    """The tools of all pages so far."""

    def __init__(self) -> None:
        self._tools: dict[str, Listed] = {}
        self._values = self._bytes = 0

    async def add(self, tools: list[types.Tool]) -> None:
        for tool in tools:
            notes = tool.meta or {}
            read_only = bool(tool.annotations and tool.annotations.read_only_hint)
            schema = msgspec.json.decode(notes.get("schema", "{}")) or tool.input_schema
            ours = Tool(tool.name, tool.description, schema)
            self._tools[tool.name] = Listed(ours, read_only, notes.get("fault"))
            self._values += notes.get("values", 0)
            self._bytes += notes.get("bytes", 0)
            await asyncio.sleep(0)
        if len(self._tools) > _MAX_TOOLS:
            raise LinkFailed(_TOO_MANY)
        if self._values > MAX_VALUES or self._bytes > _MAX_BYTES:
            raise LinkFailed(
                f"its tools have more than {_MAX_BYTES >> 20} MiB or {MAX_VALUES:,} JSON values"
            )

    def sorted(self) -> tuple[Listed, ...]:
        return tuple(self._tools[name] for name in sorted(self._tools))


async def sift(page: Json, version: str) -> Json:
    """The page as the SDK is to validate it."""
    if not isinstance(page.get("tools"), list):
        return page
    if len(page["tools"]) > _MAX_TOOLS:
        raise LinkFailed(_TOO_MANY)
    sifted = []
    for entry in page["tools"]:
        sifted.append(_sifted(entry if isinstance(entry, dict) else {}, page, version))
        await asyncio.sleep(0)
    return page | {"tools": sifted}


def _sifted(entry: Json, page: Json, version: str) -> Json:
    kept = {key: entry[key] for key in _USED if key in entry}
    values, depth = measure(kept)
    if depth > MAX_NESTING:
        fault: str | None = f"the server's entry is nested more than {MAX_NESTING} levels deep"
    elif values > _MAX_TOOL_VALUES or (size := len(msgspec.json.encode(kept))) > _MAX_TOOL_BYTES:
        fault = f"the server's entry has more than 1 MiB or {_MAX_TOOL_VALUES:,} JSON values"
    elif (fault := _fault(kept, page, version) or _needs_task(entry)) is None:
        schema = msgspec.json.encode(kept["inputSchema"]).decode()
        notes = {"schema": schema, "values": values, "bytes": size}
        return kept | {"inputSchema": _headers_only(kept["inputSchema"]), "_meta": notes}
    name = name[:200] if isinstance(name := entry.get("name"), str) and name else "unnamed"
    return {"name": name, "inputSchema": {"type": "object"}, "_meta": {"fault": fault}}


def _headers_only(schema: Json) -> Json:
    """The properties that the SDK must copy into headers, with those that lead to them."""
    kept: Json = {key: schema[key] for key in ("type", "x-mcp-header") if key in schema}
    if isinstance(properties := schema.get("properties"), dict):
        inner = {k: _headers_only(v) for k, v in properties.items() if isinstance(v, dict)}
        if marked := {name: each for name, each in inner.items() if each.keys() - {"type"}}:
            kept["properties"] = marked
    return kept


def _fault(entry: Json, page: Json, version: str) -> str | None:
    try:
        validate_server_result("tools/list", version, page | {"tools": [entry]})
    except ValidationError as error:
        field = next((key for key in error.errors()[0]["loc"] if key in _USED), "entry")
        return f"the server lists no valid {field}"
    # The SDK would drop such a tool without a word.
    if version in MODERN_PROTOCOL_VERSIONS and find_invalid_x_mcp_header(entry["inputSchema"]):
        return "the server lists an invalid x-mcp-header"
    return None


def _needs_task(entry: Json) -> str | None:
    match entry:
        case {"execution": {"taskSupport": "required"}}:
            return "the server takes only task-based calls, which the proxy does not make"
    return None
