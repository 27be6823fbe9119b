"""Web search and fetch, where MCP tools stand in for the vendor's.

The model sees and calls the MCP tools as they are. The client is shown those calls as the hosted
tool's, which is the only shape in which it looks for them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from proxy.api.history import pack, unpack
from proxy.api.operation import encode
from proxy.api.web.hits import is_url
from proxy.api.web.limits import Limits
from proxy.config.mcp import HostedTool
from proxy.core.events import McpCall, McpResult
from proxy.core.items import Call, Result
from proxy.core.request import Json
from proxy.core.stream import NextTool, ToolResult, ToolRun

SEARCH, FETCH = "web_search", "web_fetch"
_QUERY_KEYS = "query", "q", "queries", "search_query", "search_queries", "keywords", "question"
_URL_KEYS = "url", "urls", "uri"


@dataclass(frozen=True, slots=True)
class Visit:
    """A call to a stand-in. It has `queries`, or else `urls`."""

    tool: str
    queries: list[str]
    urls: Sequence[str] = ()

    @property
    def url(self) -> str | None:
        """The APIs have room for one."""
        return self.urls[0] if self.urls else None


@dataclass
class Web:
    warnings: list[str]
    tools: dict[str, tuple[HostedTool, Limits]] = field(default_factory=dict)
    """By `SEARCH` and `FETCH`."""
    copies: set[str] = field(default_factory=set)
    """The ids of these tools' calls in the history."""

    def offer(self, kind: str, stand_in: HostedTool, wire: Json, path: str) -> None:
        """A tool that is brought back by a reference, without a `wire`, keeps its limits."""
        if wire or kind not in self.tools:
            self.tools[kind] = stand_in, Limits(wire, path, self.warnings)

    def hides(self, server: str) -> bool:
        """Whether a server stands in under the hosted tool's name."""
        return any(x.server == server and x.report == "hosted" for x, _ in self.tools.values())

    def visit(self, event: McpCall) -> Visit | None:
        """None for a call that the client is not shown as a hosted tool's."""
        if event.approval_id:  # Only an MCP call can name the request that it answers.
            return None
        try:
            arguments = msgspec.json.decode(event.call.arguments, type=Json)
        except (msgspec.DecodeError, RecursionError):
            return None
        visit = self._visit(event.server, event.call.name, arguments)
        return visit if visit and self.tools[visit.tool][0].report == "hosted" else None

    async def guard(self, run: ToolRun, call_next: NextTool) -> ToolResult:
        if (visit := self._visit(run.server, run.name, run.arguments)) is None:
            return await call_next(run)
        return await self.tools[visit.tool][1].run(run, call_next, visit.urls)

    def _visit(self, server: str, name: str, arguments: Json) -> Visit | None:
        """A server may stand in with all its tools, so the arguments tell what a call is."""
        kinds = [kind for kind, (tool, _) in self.tools.items() if tool.covers(server, name)]
        texts = {key: found for key, value in arguments.items() if (found := _texts(value))}
        if not (kinds and texts):
            return None
        queries = next(filter(None, map(texts.get, _QUERY_KEYS)), None)
        named = [x for key in _URL_KEYS for x in texts.get(key, ())]
        urls = named or [x for each in texts.values() for x in each if is_url(x)]
        if SEARCH in kinds and not named and (queries or not urls):
            return Visit(SEARCH, queries or next(iter(texts.values())))
        return Visit(FETCH if FETCH in kinds else SEARCH, [], urls) if urls else None


def receipt(call: Call, result: McpResult) -> str:
    """What the model wrote and read, as opaque text for the client to send back."""
    return pack(encode((call.name, call.arguments, result.text, result.is_error)).decode())


def redeemed(opaque: object, call_id: str) -> tuple[Call, Result] | None:
    """None for another vendor's text."""
    try:
        kept = unpack(opaque) if isinstance(opaque, str) else ""
        name, arguments, text, failed = msgspec.json.decode(kept, type=tuple[str, str, str, bool])
    except msgspec.DecodeError:
        return None
    return Call(call_id, name, arguments), Result(call_id, text, failed)


def _texts(value: object) -> list[str]:
    return [x for x in (value if isinstance(value, list) else [value]) if x and isinstance(x, str)]
