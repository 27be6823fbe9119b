"""The engines' own routes, such as `/v1/embeddings`. Only those that `[routes]` lists exist.

The proxy reads the body's `model`, `priority` and `cache_salt`, and the answer's `usage`.
The rest passes as it is.
"""

from functools import partial

import msgspec

from proxy.api import tokenize
from proxy.api.body import convert, invalid, unused
from proxy.api.openai import error_body
from proxy.api.operation import Answer, Errand, Incoming, Operation
from proxy.api.serving import ServingBody
from proxy.app.gateway import Gateway
from proxy.config.routes import ENGINE_METRICS
from proxy.core.aside import aside
from proxy.core.errors import WorkerFailed
from proxy.core.events import Usage
from proxy.workers.relay import relay


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


def operations(gateway: Gateway) -> list[Operation]:
    async def handle(path: str, incoming: Incoming) -> Errand:
        if (name := incoming.body.get("model", gateway.only_model(incoming.caller))) is None:
            raise invalid("model", "This field is required, since there are several models.")
        if incoming.body.get("stream"):
            raise invalid("stream", "This route cannot stream through the proxy.")
        name = convert(name, str, "model")
        return Errand(name, partial(run, path, name, incoming))

    async def run(path: str, name: str, incoming: Incoming) -> Answer:
        served = await gateway.locate(name, incoming.caller)
        if path in tokenize.ROUTES and served.model:
            return await tokenize.ROUTES[path](served, incoming, gateway.settings.limits)
        serving = served.serving(name, convert(incoming.body, ServingBody).serving(incoming))
        body = await aside(unused, incoming.body, ServingBody)
        body["model"] = served.settings.served_name or served.settings.name
        data, warnings = await relay(served.pool, path, body, incoming.caller, serving)
        answer = _answer(data, name)
        answer.warnings = warnings
        if gateway.callers:
            await gateway.callers.charge(incoming.caller, served.settings.name, answer.usage)
        return answer

    return [
        Operation("POST", path, partial(handle, path), error_body, tokenize.FIELDS)
        for path, passes in gateway.settings.routes.items()
        if passes and path != ENGINE_METRICS
    ]


def _answer(data: bytes, model: str) -> Answer:
    """Vectors are never parsed, so they keep their digits and cost little."""
    try:
        if not data.lstrip().startswith(b"{"):
            return Answer(msgspec.json.decode(data or b"{}", type=msgspec.Raw))
        members = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except (ValueError, RecursionError):
        raise WorkerFailed("The worker's answer is not JSON, so it cannot be passed on.") from None
    named = {"model": model} if "model" in members else {}
    return Answer({**members, **named}, _usage(members.get("usage")))


def _usage(member: msgspec.Raw | None) -> Usage:
    try:
        counts = msgspec.json.decode(member or b"{}", type=_Usage)
    except msgspec.ValidationError:
        return Usage()
    written = max(counts.completion_tokens or 0, 0)
    return Usage(max(counts.prompt_tokens or (counts.total_tokens or 0) - written, 0), written)
