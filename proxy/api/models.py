"""`/v1/models`."""

import time

from proxy.api.openai import error_body
from proxy.api.operation import Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.core.errors import UnknownModel
from proxy.core.request import Json


def operations(gateway: Gateway) -> list[Operation]:
    created = int(time.time())

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": created, "owned_by": "proxy"}

    async def listing(_: Incoming) -> Json:
        return {"object": "list", "data": [card(name) for name in gateway.names()]}

    async def retrieve(incoming: Incoming) -> Json:
        name = incoming.path["model"]
        if name not in gateway.names():
            raise UnknownModel(name, gateway.names())
        return card(name)

    return [
        Operation("GET", "/v1/models", listing, error_body),
        Operation("GET", "/v1/models/{model:path}", retrieve, error_body),
    ]
