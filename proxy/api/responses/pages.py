"""Lists of items, a page at a time."""

from collections.abc import Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from proxy.api.body import invalid
from proxy.api.responses.records import in_full
from proxy.core.errors import InvalidRequest
from proxy.core.request import Json


class _Query(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def page(items: list[Json], query: Mapping[str, str]) -> Json:
    """`items` are the oldest first, and each has an id of its own."""
    try:
        asked = msgspec.convert(dict(query), _Query, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The query is not valid: {error}") from None
    items = items if asked.order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if asked.after is not None and asked.after not in ids:
        raise invalid("after", "There is no item with that id in this list.")
    start = 0 if asked.after is None else ids.index(asked.after) + 1
    return listing(items[start : start + asked.limit], start + asked.limit < len(items))


def listing(items: list[Json], has_more: bool = False) -> Json:
    return {
        "object": "list",
        "data": [in_full(item) for item in items],
        "first_id": items[0]["id"] if items else "",
        "last_id": items[-1]["id"] if items else "",
        "has_more": has_more,
    }
