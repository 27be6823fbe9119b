"""The proxy's own tool search, over deferred tools of MCP servers and of the client.

It keeps no state: the conversation says which tools the model has seen, and a round is offered
only those. A search is a call like any other to the loop, but no server and no plugin has a part.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from proxy import Call, Item, Next, Request, Result
from proxy.config.mcp import McpServerSettings
from proxy.mcp import Offered, Outcome, Toolset
from proxy.mcp.tools import Server
from proxy.search import ranking, text

SERVER = Server("tool_search", McpServerSettings(enabled=False))
"""What searches are reported and counted under."""


class Searcher:
    def __init__(self, request: Request, toolset: Toolset) -> None:
        asked = request.mcp.search
        own = {tool.name: tool for tool in request.tools if tool.deferred} if asked else {}
        self._tools = own | toolset.deferred
        self._hidden = set(toolset.deferred).union(asked.unseen if asked else ())
        self._kinds = asked.kinds if asked else _own_search(request, toolset)
        groups = (*(asked.groups if asked else ()), *toolset.groups)
        offers = {
            name: Offered(text.search_tool(name, kind, groups), SERVER, name, True, False)
            for name, kind in self._kinds.items()
        }
        self.toolset = replace(toolset, offered=toolset.offered | offers)
        """With the search tools."""
        choice = request.tool_choice
        self._choice = choice.after or choice
        named = () if any(map(choice.allows, self._kinds)) else choice.names or ()
        self._upfront = self._hidden.intersection(named)
        """Chosen by the client, which left the model no way to search for them."""
        self._hidden -= self._upfront

    def before(self, call_next: Next) -> Next:
        """Offer each round only the tools that the model has come across."""
        return lambda request: call_next(self._narrowed(request))

    def _narrowed(self, request: Request) -> Request:
        items = tuple(self._read(request.items))
        seen = [tool for tool in request.tools if tool.name not in self._hidden]
        tools = tuple(replace(x, deferred=False) if x.name in self._upfront else x for x in seen)
        choice = request.tool_choice
        if choice.names:
            choice = replace(choice, names=tuple(x for x in choice.names if x not in self._hidden))
        return replace(request, items=items, tools=tools, tool_choice=choice)

    def unread(self, name: str) -> str | None:
        """The definition of a tool that the model has called without having seen it."""
        return text.definition(self._tools[name]) if name in self._hidden else None

    async def run(self, name: str, arguments: Mapping[str, str]) -> Outcome:
        kind = self._kinds[name]
        rank = ranking.by_query if kind == "query" else ranking.by_pattern
        offers, choice = self.toolset.offered, self._choice
        entries = [
            (offers[k].server.label if k in offers else "", x) for k, x in self._tools.items()
        ]
        if choice.names is not None or choice.barred or choice.mode == "none":
            entries = [entry for entry in entries if choice.allows(entry[1].name)]
        try:
            tools = await asyncio.to_thread(rank, entries, arguments[kind], text.RESULTS)
        except ValueError as error:
            return Outcome(f"{error}.", "invalid_arguments")
        return Outcome(text.found(map(text.definition, tools)))

    def _read(self, items: Sequence[Item]) -> Iterator[Item]:
        """Note what was found or called. An API may give only the name of an MCP tool that was."""
        searches: set[str] = set()
        for item in items:
            if isinstance(item, Call):
                self._hidden.discard(item.name)
                (searches.add if item.name in self._kinds else searches.discard)(item.id)
            elif isinstance(item, Result) and item.call_id in searches:
                self._hidden.difference_update(text.announced(item.text))
                item = replace(item, text=text.resolved(item.text, self._tools))
            yield item


def _own_search(request: Request, toolset: Toolset) -> Mapping[str, text.SearchKind]:
    """For a client that asks for no search. Codex has a `tool_search` of its own."""
    name, taken = "tool_search", {tool.name for tool in request.tools}
    while name in taken or name in toolset.offered:
        name = f"server_{name}"
    return {name: "query"}
