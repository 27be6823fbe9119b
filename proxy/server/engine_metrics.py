"""An engine's own metrics, for a sidecar whose engine listens on loopback alone."""

import asyncio

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from proxy.app.gateway import Gateway
from proxy.config.routes import ENGINE_METRICS
from proxy.core.errors import ProxyError
from proxy.workers.relay import http_of

_SECONDS = 10
_EXPOSITION = "text/plain; version=0.0.4"


def routes(gateway: Gateway) -> list[Route]:
    async def scrape(request: Request) -> Response:
        # It needs no key, so no answer tells of a worker's address or repeats its error.
        workers = {w.key: w for model in gateway.models for w in model.pool.workers}
        wanted = request.query_params.get("worker", next(iter(workers), ""))
        if len(workers) > 1 and "worker" not in request.query_params:
            return PlainTextResponse("There are several workers; name one as ?worker=URL.", 400)
        if (worker := workers.get(wanted)) is None:
            return PlainTextResponse("There is no such worker.", 404)
        if worker.error is not None:
            return PlainTextResponse("The worker is down.", 503)
        if (transport := http_of(worker)) is None:
            return PlainTextResponse("The worker speaks gRPC, which has no metrics page.", 404)
        try:
            async with asyncio.timeout(_SECONDS):
                page = await transport.fetch("GET", "/metrics", None, {})
        except (ProxyError, TimeoutError):
            return PlainTextResponse("The worker did not serve /metrics; it may need a flag.", 502)
        return Response(page, media_type=_EXPOSITION)

    return [Route(ENGINE_METRICS, scrape)] if gateway.settings.routes.get(ENGINE_METRICS) else []
