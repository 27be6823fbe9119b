"""A client that asks for tool search or web search is shown the searches, and perhaps not the MCP
calls around them. Its copy of such a reply is recognised without the searches, which the stored one
has too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from proxy import Call, Item, Request, Result
from proxy.middleware.mcp.transcript import Entry


def without_searches(request: Request) -> Request:
    if not (request.mcp.search or request.mcp.copies):
        return request
    return replace(request, items=tuple(item for item, search in _sorted(request) if not search))


def with_searches(restored: Sequence[Entry], request: Request) -> Sequence[Entry]:
    """Put back the searches that no stored reply has brought, each before the item it preceded."""
    if not (request.mcp.search or request.mcp.copies):
        return restored
    stored = {each.id for each in restored if isinstance(each, Call)}
    before: dict[int, list[Item]] = {}
    waiting: list[Item] = []
    for item, search in _sorted(request):
        if not search:
            before[id(item)], waiting = waiting, []
        elif search not in stored:
            waiting.append(item)
    return [x for entry in restored for x in (*before.get(id(entry), ()), entry)] + waiting


def is_all_shown(reply: Sequence[Entry], calls: Sequence[Call], request: Request) -> bool:
    """Whether a reply has nothing but searches and the client's own `calls`."""
    search = request.mcp.search
    others = (each for each in reply if isinstance(each, Call) and each not in calls)
    return search is not None and all(call.name in search.kinds for call in others)


def _sorted(request: Request) -> Iterator[tuple[Item, str | None]]:
    """Each item, and the id of the search that it is the call or the result of."""
    kinds = request.mcp.search.kinds if request.mcp.search else {}
    searches = set()
    for item in request.items:
        if isinstance(item, Call) and (item.name in kinds or item.id in request.mcp.copies):
            searches.add(item.id)
            yield item, item.id
        elif isinstance(item, Result) and item.call_id in searches:
            searches.remove(item.call_id)
            yield item, item.call_id
        else:
            yield item, None
