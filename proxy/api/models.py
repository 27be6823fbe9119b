"""`/v1/models`. OpenAI, Anthropic and Codex share the route, so an answer has the fields of all."""

from datetime import UTC, datetime

from proxy.api import codex
from proxy.api.openai import error_body
from proxy.api.operation import Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.core.errors import UnknownModel
from proxy.core.request import Json


def operations(gateway: Gateway) -> list[Operation]:
    created = datetime.now(UTC).replace(microsecond=0)

    def context(name: str) -> int | None:
        if facts := gateway.facts(name):
            return facts.context_length
        # A model that is not open yet will have the settings of the last.
        return (gateway.peek(name) or gateway.models[-1]).settings.context_length

    def for_codex(rank: int, name: str) -> Json:
        thinks = sees = True  # Unless it is known not to. A chat upstream does not say.
        if (model := gateway.peek(name)) and (backend := model.backend):
            thinks = backend.facts.chat or backend.facts.formats.reasoning is not None
            sees = model.settings.images.enabled is not False and not backend.sight().blind
        return codex.entry(name, rank, context(name), thinks, sees)

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": int(created.timestamp()),
            "owned_by": "proxy",
            "type": "model",
            "display_name": name,
            "created_at": created,
            "lifecycle": "active",
            "max_model_len": (tokens := context(name)),
            "max_input_tokens": tokens,
        }

    async def listing(incoming: Incoming) -> Json:
        names = gateway.names(incoming.caller)
        return {
            "object": "list",
            "data": [card(name) for name in names],
            "models": [for_codex(rank, name) for rank, name in enumerate(names, 1)],
            "has_more": False,
            "first_id": names[0] if names else None,
            "last_id": names[-1] if names else None,
        }

    async def retrieve(incoming: Incoming) -> Json:
        name = incoming.path["model"]
        exists = name in gateway.names() or name in gateway.catalog.offered or gateway.matched(name)
        if not (exists and gateway.allows(incoming.caller, name)):
            raise UnknownModel(name, gateway.names(incoming.caller))
        return card(name)

    return [
        Operation("GET", "/v1/models", listing, error_body),
        Operation("GET", "/v1/models/{model:path}", retrieve, error_body),
    ]
