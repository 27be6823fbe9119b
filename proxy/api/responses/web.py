"""A stand-in's calls as `web_search_call` items, and back.

`call_id` and `encrypted_content` are not OpenAI's fields. With them, a history has the search,
though the store may not.
"""

from proxy.api.web import Visit, receipt, redeemed
from proxy.api.web.hits import hits
from proxy.core.events import McpResult
from proxy.core.items import Call, Result
from proxy.core.request import Json


def begun(call: Call, visit: Visit) -> Json:
    action: Json = {"type": "open_page", "url": visit.url}
    if visit.queries:
        action = {"type": "search", "query": visit.queries[0], "queries": visit.queries}
    return {"call_id": call.id, "status": "in_progress", "action": action}


def end(item: Json, call: Call, result: McpResult) -> None:
    item["encrypted_content"] = receipt(call, result)
    if item["action"]["type"] == "search" and not result.is_error:
        found = hits(result.text)
        item["action"]["sources"] = [{"type": "url", "url": hit.url} for hit in found]
        item["results"] = [
            {"type": "text_result", "url": x.url, "title": x.title, "snippet": x.snippet}
            for x in found
        ]


def read(item: Json) -> tuple[Call, Result] | None:
    key = item.get("call_id")
    return redeemed(item.get("encrypted_content"), key) if isinstance(key, str) else None
