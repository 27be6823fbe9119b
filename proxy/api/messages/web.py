"""A stand-in's calls and results as the blocks of `web_search` and `web_fetch`, and back."""

from collections import Counter

from msgspec import Struct

from proxy.api.body import convert
from proxy.api.operation import encode
from proxy.api.web import FETCH, SEARCH, Visit, Web, receipt, redeemed
from proxy.api.web.hits import hits
from proxy.api.web.limits import EXCLUDED, USED_UP
from proxy.core.events import McpCall, McpResult
from proxy.core.items import Call, Item, Result
from proxy.core.request import Json

_CODES = {
    USED_UP: "max_uses_exceeded",
    EXCLUDED: "url_not_allowed",
    "The limit on tool use": "max_uses_exceeded",
    "The arguments are invalid": "invalid_tool_input",
}


class _Source(Struct):
    type: str
    data: str = ""


class _Document(Struct):
    source: _Source


class _Content(Struct):
    """A search's hit, a fetched page or an error."""

    url: str = ""
    title: str | None = None
    encrypted_content: str | None = None
    content: _Document | None = None
    error_code: str | None = None


class _Block(Struct):
    tool_use_id: str
    content: list[_Content] | _Content


class Blocks:
    def __init__(self, web: Web) -> None:
        self._web = web
        self._running: dict[str, tuple[Call, Visit]] = {}
        self._uses: Counter[str] = Counter()

    @property
    def usage(self) -> Json:
        return {f"{tool}_requests": self._uses[tool] for tool in (SEARCH, FETCH)}

    def use(self, event: McpCall) -> Call | None:
        """The call as the client is shown it. `web_search` has no block for opening a page."""
        visit = self._web.visit(event)
        if visit is None or (visit.tool == SEARCH and visit.url):
            return None
        self._running[event.call.id] = event.call, visit
        arguments = {"url": visit.url} if visit.url else {"query": "; ".join(visit.queries)}
        return Call(event.call.id, visit.tool, encode(arguments).decode())

    def result(self, event: McpResult) -> Json | None:
        if event.call_id not in self._running:
            return None
        call, visit = self._running.pop(event.call_id)
        self._uses[visit.tool] += not event.is_error
        return _result(call, visit, event)


def _result(call: Call, visit: Visit, result: McpResult) -> Json:
    kind = f"{visit.tool}_tool_result"
    content: Json | list[Json]
    if result.is_error:
        why = result.text.removeprefix("Error: ")
        code = next((code for text, code in _CODES.items() if why.startswith(text)), "unavailable")
        content = {"type": f"{kind}_error", "error_code": code}
    elif visit.url:
        source = {"type": "text", "media_type": "text/plain", "data": result.text}
        page = {"type": "document", "source": source}
        content = {"type": "web_fetch_result", "url": visit.url, "content": page}
    else:
        content = [
            {"type": "web_search_result", "url": hit.url, "title": hit.title, "page_age": None}
            | {"encrypted_content": "" if index else receipt(call, result)}
            for index, hit in enumerate(hits(result.text))
        ]
    return {"type": kind, "tool_use_id": call.id, "content": content}


def read_result(block: Json, path: str, written: dict[str, Call]) -> Result:
    """`written` gains the call as the model wrote it, if the block has that."""
    wire = convert(block, _Block, path)
    key, content = wire.tool_use_id, wire.content
    if isinstance(content, list):
        if content and (kept := redeemed(content[0].encrypted_content, key)):
            written[key] = kept[0]
            return kept[1]
        lines = [f"{hit.title or hit.url} ({hit.url})" for hit in content]
        return Result(key, "\n".join(lines) or "The search named no page.")
    if content.error_code:
        return Result(key, f"Error: {content.error_code}", is_error=True)
    source = content.content.source if content.content else None
    is_text = source is not None and source.type == "text"
    return Result(key, source.data if source and is_text else f"[{content.url}: not shown]")


def settled(
    items: list[Item], copies: set[str], written: dict[str, Call], warnings: list[str]
) -> list[Item]:
    """The calls as they were written. One without its result is left out, and the reverse."""
    calls = {item.id for item in items if isinstance(item, Call)}
    halves = copies - (calls & {item.call_id for item in items if isinstance(item, Result)})
    if halves:
        warnings.append("messages: a web tool's block without its other half was left out")
    return [
        written.get(item.id, item) if isinstance(item, Call) else item
        for item in items
        if not (isinstance(item, Call) and item.id in halves)
        and not (isinstance(item, Result) and item.call_id in halves)
    ]
