"""The application that the HTTP server calls, whose configuration can be replaced.

New requests go to the newest generation. An older one is closed when its last request has ended.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from itertools import chain

from starlette.types import Receive, Scope, Send

from proxy.api.openai import error_body
from proxy.api.operation import refusal
from proxy.config.files import Versions
from proxy.config.settings import Settings
from proxy.core.errors import Refused
from proxy.server.connection import TRANSPORT
from proxy.server.generation import Generation, generation
from proxy.server.sockets import limit_sending
from proxy.server.tls import replace_certificate

HEADER_BYTES = 64 * 1024
_LOOK_SECONDS = 0.1


class Service:
    def __init__(self, first: Generation, sock: socket.socket) -> None:
        self._sock = sock
        self.current = first
        self.tls = first.certificate
        """The context that the server listens with."""
        self.after_retiring: Callable[[bool], None] = lambda _: None
        """Told when a generation has been closed, and whether a model or a plugin went with it."""
        self.after_draining: set[Callable[[], None]] = set()
        self._retiring: dict[asyncio.Task[None], Generation] = {}

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        # The servers measure only headers that are still unfinished after a read.
        parts = chain(*scope["headers"], (scope["raw_path"], scope["query_string"]))
        if len(b"  ".join(parts)) > HEADER_BYTES:
            error = Refused(431, "headers_too_large", "The headers are over 64 KB.")
            refuse = refusal("_OTHER", "/*", error, error_body)
            return self.current.responder.respond(refuse, scope, receive, send)
        if TRANSPORT in scope and scope["path"] == "/v1/responses":
            from proxy.server import websocket

            return websocket.serve(self, scope, receive, send)
        return self.current.app(scope, receive, send)

    async def apply(self, settings: Settings, files: Versions) -> None:
        """Serve new requests with `settings`. If this raises, nothing has changed."""
        old = self.current
        self.current = new = await generation(settings, files, old)
        new.gateway.take_over(old.gateway)
        limit_sending(self._sock, settings)
        if self.tls and new.certificate:
            replace_certificate(self.tls, new.certificate)
        lost = not old.gateway.large_parts() <= new.gateway.large_parts()
        task = asyncio.create_task(self._retire(old))
        self._retiring[task] = old
        task.add_done_callback(self._retiring.pop)
        task.add_done_callback(lambda _: self.after_retiring(lost))

    async def _retire(self, old: Generation) -> None:
        while old.responder.busy:  # noqa: ASYNC110  An event would cost every request something.
            await asyncio.sleep(_LOOK_SECONDS)
        await old.stack.aclose()

    async def drain(self) -> None:
        server = self.current.gateway.settings.server
        everyone = self.current, *self._retiring.values()
        await asyncio.gather(*(each.responder.drain(server) for each in everyone))
        for tell in self.after_draining:
            tell()

    async def aclose(self) -> None:
        """Close every generation, the oldest first."""
        for task, old in list(self._retiring.items()):
            old.responder.abandon()
            await task
        await self.current.stack.aclose()
