"""`/v1/responses`."""

import time
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from proxy.api.body import check, convert, invalid
from proxy.api.openai import error_body
from proxy.api.operation import Exchange, Incoming, Operation
from proxy.api.responses.compact import TRIGGER, CompactionEncoder, inherited
from proxy.api.responses.decoder import Decoded, ResponsesBody, decode
from proxy.api.responses.echo import complete
from proxy.api.responses.encoder import ResponseEncoder
from proxy.api.responses.records import StoredResponses, listed
from proxy.api.responses.summaries import without_replaced
from proxy.app.gateway import Gateway
from proxy.core.errors import InvalidRequest
from proxy.core.request import Json

_FIELDS = {
    "items": "input",
    "max_tokens": "max_output_tokens",
    "constraint": "text.format",
    "logprobs": "top_logprobs",
    "thinking": "reasoning",
    "template_args": "chat_template_kwargs",
    "mcp": "tools",
}


class _Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def operations(gateway: Gateway) -> list[Operation]:
    hosted, limits = gateway.settings.hosted_tools, gateway.settings.limits
    records = StoredResponses(gateway.store, limits)

    async def read(incoming: Incoming) -> tuple[ResponsesBody, list[Json], Decoded]:
        body = convert(_with_model(incoming, gateway), ResponsesBody)
        earlier, new = await records.gather(incoming.caller, body.previous_response_id, body.items)
        return body, earlier + new, decode(body, earlier, new, incoming, hosted)

    async def create(incoming: Incoming) -> Exchange:
        body, history, decoded = await read(incoming)
        save = None
        if body.store:
            save = partial(records.save, incoming.caller, without_replaced(history))
        complete(decoded.echo, incoming.body, gateway.facts(body.model))
        encoder = ResponseEncoder(decoded, time.time, save)
        return Exchange(
            [decoded.request], encoder, body.stream, decoded.warnings, keep_alive=encoder.keep_alive
        )

    async def compact(incoming: Incoming) -> Exchange:
        if "model" not in incoming.body:
            raise invalid("model", "This field is required.")
        asked = convert(incoming.body, ResponsesBody)
        fields = incoming.body | {"input": [*asked.items, TRIGGER]}
        if key := asked.previous_response_id:
            record = await records.load(incoming.caller, key, "previous_response_id")
            fields = inherited(record.response) | fields
        _, history, decoded = await read(replace(incoming, body=fields))
        encoder = CompactionEncoder(decoded, history, gateway.facts(asked.model))
        return Exchange([decoded.request], encoder, False, decoded.warnings)

    async def count(incoming: Incoming) -> Json:
        request = (await read(incoming))[2].request
        check([request], limits)
        tokens = await gateway.count_tokens(request)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    async def retrieve(incoming: Incoming) -> Json:
        if incoming.query.get("stream", "").lower() == "true":
            raise invalid("stream", "A stored response cannot be streamed again.")
        return (await records.load(incoming.caller, incoming.path["id"])).response

    async def delete(incoming: Incoming) -> Json:
        await records.delete(incoming.caller, incoming.path["id"])
        return {"id": incoming.path["id"], "object": "response.deleted", "deleted": True}

    async def input_items(incoming: Incoming) -> Json:
        try:
            page = msgspec.convert(dict(incoming.query), _Page, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"The query is not valid: {error}") from None
        items = listed(await records.load(incoming.caller, incoming.path["id"]))
        return _page(items if page.order == "asc" else items[::-1], page)

    return [
        Operation(method, f"/v1/responses{path}", handle, error_body, _FIELDS)
        for method, path, handle in (
            ("POST", "", create),
            ("POST", "/compact", compact),
            ("POST", "/input_tokens", count),
            ("GET", "/{id}", retrieve),
            ("DELETE", "/{id}", delete),
            ("GET", "/{id}/input_items", input_items),
        )
    ]


def _with_model(incoming: Incoming, gateway: Gateway) -> Json:
    body, caller = incoming.body, incoming.caller
    if "model" in body:
        return body
    if (name := gateway.only_model(caller)) is None:
        raise invalid("model", f"Name one of the models: {', '.join(gateway.names(caller))}.")
    return body | {"model": name}


def _page(items: list[Json], page: _Page) -> Json:
    ids = [item["id"] for item in items]
    if page.after is not None and page.after not in ids:
        raise invalid("after", "This response has no input item with that id.")
    start = 0 if page.after is None else ids.index(page.after) + 1
    data = items[start : start + page.limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else "",
        "last_id": data[-1]["id"] if data else "",
        "has_more": start + page.limit < len(items),
    }
