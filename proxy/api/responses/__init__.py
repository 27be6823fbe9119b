"""`/v1/responses` and `/v1/conversations`."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from proxy.api.body import check, convert, invalid
from proxy.api.openai import error_body
from proxy.api.operation import Exchange, Incoming, Operation
from proxy.api.responses.compact import TRIGGER, CompactionEncoder, inherited
from proxy.api.responses.decoder import Decoded, ResponsesBody, decode
from proxy.api.responses.echo import complete
from proxy.api.responses.encoder import ResponseEncoder
from proxy.api.responses.full import in_mid_task, urge_compaction
from proxy.api.responses.pages import page
from proxy.api.responses.records import Past, StoredResponses, listed
from proxy.api.responses.summaries import without_replaced
from proxy.app.gateway import Gateway
from proxy.core.aside import aside
from proxy.core.request import Json

if TYPE_CHECKING:
    from proxy.api.responses.conversations import Conversations

_FIELDS = {
    "items": "input",
    "max_tokens": "max_output_tokens",
    "constraint": "text.format",
    "logprobs": "top_logprobs",
    "thinking": "reasoning",
    "template_args": "chat_template_kwargs",
    "mcp": "tools",
}


def operations(gateway: Gateway, kept: StoredResponses | None = None) -> list[Operation]:
    hosted, limits = gateway.settings.hosted_tools, gateway.settings.limits
    records = kept or StoredResponses(gateway.store, limits)

    @cache
    def conversations() -> "Conversations":
        from proxy.api.responses.conversations import Conversations

        return Conversations(gateway, records)

    async def read(incoming: Incoming) -> tuple[ResponsesBody, Past, list[Json], Decoded]:
        body = await aside(convert, _with_model(incoming, gateway), ResponsesBody)
        if (key := body.conversation_id) is None:
            past = await records.past(incoming.caller, body.previous_response_id)
        elif body.previous_response_id is None:
            past = await conversations().past(incoming.caller, key, body.items)
        else:
            raise invalid("conversation", "It cannot be combined with previous_response_id.")
        new = await records.resolve(incoming.caller, body.items, past.size, "input")
        return body, past, new, await aside(decode, body, past.items, new, incoming, hosted)

    async def create(incoming: Incoming) -> Exchange:
        body, past, new, decoded = await read(incoming)
        save, key = None, body.conversation_id
        if body.store or records.takes_unstored:
            # A conversation keeps what a compaction replaced, so sharing that costs nothing.
            history = past.items + new if key else without_replaced(past.items + new)
            save = partial(records.save, incoming.caller, past, history)
        if key:
            save = partial(conversations().add_turn, incoming.caller, key, new, save)
        complete(decoded.echo, incoming.body, gateway.facts(body.model))
        encoder = await aside(ResponseEncoder, decoded, time.time, save)
        exchange = Exchange([decoded.request], encoder, body.stream, decoded.warnings)
        # Three events close a text before the last, which stands for the stored response too.
        exchange.keep_alive, exchange.copies = encoder.keep_alive, 4 if body.stream else 2
        if in_mid_task(decoded.request):
            exchange.generate = partial(urge_compaction, gateway, encoder)
        return exchange

    async def compact(incoming: Incoming) -> Exchange:
        if "model" not in incoming.body:
            raise invalid("model", "This field is required.")
        asked = await aside(convert, incoming.body, ResponsesBody)
        fields = incoming.body | {"input": [*asked.items, TRIGGER]}
        if key := asked.previous_response_id:
            record = await records.load(incoming.caller, key, "previous_response_id")
            fields = inherited(record.response) | fields
        _, past, new, decoded = await read(replace(incoming, body=fields))
        encoder = CompactionEncoder(decoded, past.items + new, gateway.facts(asked.model))
        return Exchange([decoded.request], encoder, False, decoded.warnings)

    async def count(incoming: Incoming) -> Json:
        request = (await read(incoming))[-1].request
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
        record = await records.load_whole(incoming.caller, incoming.path["id"])
        return await aside(lambda: page(listed(record), incoming.query))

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
    ] + _conversation_routes(conversations)


def _conversation_routes(api: Callable[[], "Conversations"]) -> list[Operation]:
    def route(method: str, path: str, handle: Callable[[Incoming], Awaitable[Json]]) -> Operation:
        return Operation(method, f"/v1/conversations{path}", handle, error_body)

    return [
        route("POST", "", lambda x: api().create(x)),
        route("GET", "/{id}", lambda x: api().retrieve(x)),
        route("POST", "/{id}", lambda x: api().update(x)),
        route("DELETE", "/{id}", lambda x: api().delete(x)),
        route("POST", "/{id}/items", lambda x: api().add_items(x)),
        route("GET", "/{id}/items", lambda x: api().list_items(x)),
        route("GET", "/{id}/items/{item}", lambda x: api().retrieve_item(x)),
        route("DELETE", "/{id}/items/{item}", lambda x: api().delete_item(x)),
    ]


def _with_model(incoming: Incoming, gateway: Gateway) -> Json:
    body, caller = incoming.body, incoming.caller
    if "model" in body:
        return body
    if (name := gateway.only_model(caller)) is None:
        raise invalid("model", f"Name one of the models: {', '.join(gateway.names(caller))}.")
    return body | {"model": name}
