"""`/v1/models`. OpenAI and Anthropic share the route, so an answer has the fields of both."""

from datetime import UTC, datetime

from proxy.api.openai import error_body
from proxy.api.operation import Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.core.errors import UnknownModel
from proxy.core.request import Json


def operations(gateway: Gateway) -> list[Operation]:
    created = datetime.now(UTC).replace(microsecond=0)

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
        }

    async def listing(incoming: Incoming) -> Json:
        names = gateway.names(incoming.caller)
        return {
            "object": "list",
            "data": [card(name) for name in names],
            "has_more": False,
            "first_id": names[0] if names else None,
            "last_id": names[-1] if names else None,
        }

    async def retrieve(incoming: Incoming) -> Json:
        name = incoming.path["model"]
        exists = name in gateway.names() or name in gateway.catalog.offered
        if not (exists and gateway.allows(incoming.caller, name)):
            raise UnknownModel(name, gateway.names(incoming.caller))
        return card(name)

    return [
        Operation("GET", "/v1/models", listing, error_body),
        Operation("GET", "/v1/models/{model:path}", retrieve, error_body),
    ]
