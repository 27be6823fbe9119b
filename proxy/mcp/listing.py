"""A server's listing, judged tool by tool. Importing this takes seconds.

The SDK validates a page whole, so one bad entry would take all of its server's tools away. Each
such entry is swapped for a valid one that only says what was wrong.
"""

from typing import Any

import mcp_types as types
from mcp.client import MCPMessage, SendNext
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from proxy.core.request import Json, Tool
from proxy.mcp.tools import Listed

_USED = ("name", "description", "inputSchema", "annotations")
"""The other fields are dropped, so that a fault in them costs nothing."""


async def sift(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """The SDK's middleware, which sees a result before it is validated."""
    page = await call_next(message)
    if message.method != "tools/list" or not isinstance(page.get("tools"), list):
        return page
    version = message.context.protocol_version
    entries = (entry if isinstance(entry, dict) else {} for entry in page["tools"])
    return page | {"tools": [_sifted(entry, page, version) for entry in entries]}


def listed(tool: types.Tool) -> Listed:
    read_only = bool(tool.annotations and tool.annotations.read_only_hint)
    fault = (tool.meta or {}).get("fault")
    return Listed(Tool(tool.name, tool.description, tool.input_schema), read_only, fault)


def _sifted(entry: Json, page: Json, version: str) -> Json:
    kept = {key: entry[key] for key in _USED if key in entry}
    if (fault := _fault(kept, page, version) or _needs_task(entry)) is None:
        return kept
    name = name if isinstance(name := entry.get("name"), str) and name else "unnamed"
    return {"name": name, "inputSchema": {"type": "object"}, "_meta": {"fault": fault}}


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
