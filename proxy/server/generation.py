"""All that one configuration makes. A request stays with the generation that it arrived in."""

from __future__ import annotations

import ssl
from contextlib import AsyncExitStack
from dataclasses import dataclass

from starlette.types import ASGIApp

from proxy.app.gateway import Gateway
from proxy.config.files import Versions
from proxy.config.parts import Parts
from proxy.config.settings import Settings
from proxy.server.responder import Responder
from proxy.server.routes import application
from proxy.server.tls import load_certificate


@dataclass(eq=False, slots=True)
class Generation:
    gateway: Gateway
    responder: Responder
    app: ASGIApp
    certificate: ssl.SSLContext | None
    stack: AsyncExitStack


async def generation(
    settings: Settings, files: Versions, serving: Generation | None = None
) -> Generation:
    """Build and start one, beside the one that is `serving`. If this raises, nothing has changed.

    What a reload should keep is built through `gateway.parts`. The rest needs no care.
    """
    previous = serving.gateway if serving else None
    async with AsyncExitStack() as stack:
        parts = Parts(files, previous.parts if previous else None)
        stack.push_async_callback(parts.aclose)
        certificate = load_certificate(settings.server)
        gateway = Gateway(settings, parts, previous)
        responder = Responder(gateway)
        if serving:
            responder.guard.check_after(serving.responder.guard)
        app = application(gateway, responder)
        await stack.enter_async_context(gateway.running())
        if previous:
            await gateway.ready_to_replace(previous)
        return Generation(gateway, responder, app, certificate, stack.pop_all())
