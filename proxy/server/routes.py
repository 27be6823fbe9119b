"""The Starlette application."""

import asyncio
from collections.abc import Awaitable

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router, compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.api import chat, completions, messages, models, passthrough, responses
from proxy.api.openai import error_body
from proxy.api.operation import Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.core.errors import NotFound, Refused
from proxy.core.request import Json
from proxy.server import engine_metrics, status
from proxy.server.responder import OperationApp, Responder
from proxy.telemetry import metrics


def operations(gateway: Gateway) -> list[Operation]:
    apis = chat, completions, responses, messages, models, passthrough
    return [operation for api in apis for operation in api.operations(gateway)]


def application(gateway: Gateway, responder: Responder) -> ASGIApp:
    async def ready(_: Request) -> Response:
        # One model is enough: replicas share workers, so one model's outage would unready them all.
        up = sum(model.ready for model in gateway.models)
        state = "draining" if responder.draining else "ready" if up else "waiting for workers"
        body = {"status": state, "models": len(gateway.models), "models_ready": up}
        return JSONResponse(body, 200 if state == "ready" else 503)

    async def scrape(_: Request) -> Response:
        page = await asyncio.to_thread(lambda: generate_latest(metrics.registry()))
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    known = [*operations(gateway), status.operation(gateway)]
    routes = [
        *(Route(op.path, OperationApp(responder, op), methods=[op.method]) for op in known),
        Route("/health", JSONResponse({"status": "ok"}), methods=["GET"]),
        Route("/ready", ready),
        Route("/metrics", scrape),
        *engine_metrics.routes(gateway),
        Route("/{path:path}", OperationApp(responder, _fallback(known))),
    ]
    # The responder handles every error, and Starlette's own handlers would wrap each write.
    router = Router(routes, redirect_slashes=False)
    posts = {op.path: op for op in reversed(known) if op.method == "POST" and "{" not in op.path}

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Each token resumes, and each open stream keeps, every coroutine above the responder. So
        generations go round the router's four, which would add 5% to a token."""
        if scope["method"] == "POST" and (operation := posts.get(scope["path"])):
            return responder.respond(operation, scope, receive, send)
        return router(scope, receive, send)

    if not (origins := gateway.settings.server.cors_origins):
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-request-id", "x-proxy-warning", "retry-after"],
    )


def _fallback(known: list[Operation]) -> Operation:
    """The answer to a route that does not exist. It is an operation, so its body is bounded."""
    patterns = [(compile_path(operation.path)[0], operation.method) for operation in known]
    posts = ", ".join(operation.path for operation in known if operation.method == "POST")

    async def refuse(incoming: Incoming) -> Json:
        path = "/" + incoming.path["path"]
        if methods := [method for pattern, method in patterns if pattern.match(path)]:
            raise Refused(405, "method_not_allowed", f"Use {' or '.join(methods)} on this route.")
        raise NotFound(f"There is no route {path[:200]!r}. The APIs are at {posts}.")

    return Operation("_OTHER", "/*", refuse, error_body)
