"""Tool searches as output items. They have no events of their own, so each is sent whole."""

from collections.abc import Iterable

import msgspec

from proxy.api.responses.tools import Tools
from proxy.core.events import McpListed, McpResult
from proxy.core.items import Call
from proxy.core.request import Json
from proxy.search.text import announced


def search_call(call: Call, execution: str, complete: bool = True) -> Json:
    """Arguments that are no JSON object stay the text that the model wrote."""
    arguments: Json | str
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=Json)
    except (msgspec.DecodeError, RecursionError):
        arguments = call.arguments
    return _fields(call.id, execution, complete) | {"arguments": arguments}


def search_output(result: McpResult, tools: Tools, listings: Iterable[McpListed]) -> Json:
    """An MCP tool is given by its name alone, so that no client takes it for one of its own."""
    labels = {tool.name: each.server for each in listings for tool in each.tools}
    found: list[Json] = []
    for name in announced(result.text):
        served = {"type": "mcp", "server_label": labels.get(name), "allowed_tools": [name]}
        tool: Json = tools.listed(name) or served
        key = {"namespace": "tools", "mcp": "allowed_tools"}.get(tool["type"])
        if key and found and found[-1] | {key: None} == tool | {key: None}:
            found[-1][key] += tool[key]
        else:
            found.append(tool)
    return _fields(result.call_id, "server", not result.is_error) | {"tools": found}


def _fields(call_id: str, execution: str, complete: bool) -> Json:
    status = "completed" if complete else "incomplete"
    return {"call_id": call_id, "execution": execution, "status": status}
