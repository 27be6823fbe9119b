"""Responses over WebSocket. It is imported when the first client asks for one.

Each message goes to the responder as a streamed request of its own, with the handshake's headers
and the newest configuration. So keys, limits, the budget, hang-ups, the drain, metrics and traces
are those of HTTP. Messages are served one at a time.
"""

from __future__ import annotations

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from starlette.types import Message, Receive, Scope, Send
from wsproto.connection import SERVER
from wsproto.events import AcceptConnection
from wsproto.frame_protocol import CloseReason
from wsproto.handshake import H11Handshake
from wsproto.utilities import RemoteProtocolError

from proxy.api.openai import error_body
from proxy.api.operation import refusal
from proxy.api.responses.turns import EXPIRED, Lanes, Turn
from proxy.config.server import Limits
from proxy.core.errors import ProxyError, Refused
from proxy.server.connection import HANG_UP, TRANSPORT
from proxy.server.frames import Frames
from proxy.telemetry import metrics

if TYPE_CHECKING:
    from proxy.server.service import Service

LIFETIME = 3600
"""In seconds, as Open Responses sets it."""

_Ending: TypeAlias = tuple[CloseReason, str]
_STOPPING = CloseReason.SERVICE_RESTART, "The server is shutting down."
_OF_ONE_REQUEST = (b"content-", b"idempotency-key", b"x-stainless-retry-count")


async def serve(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    try:
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        service.current.responder.admit("GET", headers)
        greeting = _accept(scope)
    except ProxyError as error:
        refuse = refusal("GET", scope["path"], error, error_body)
        await service.current.responder.respond(refuse, scope, receive, send)
    else:
        if not scope[TRANSPORT].is_closing():
            with metrics.WEBSOCKETS.track_inprogress():
                await _Session(service, scope, Frames(scope[TRANSPORT], greeting)).run()


def _accept(scope: Scope) -> bytes:
    handshake = H11Handshake(SERVER)
    # Under uvicorn, the offer itself is no longer among the headers.
    headers = dict(scope["headers"]) | {b"upgrade": b"websocket"}
    try:
        handshake.initiate_upgrade_connection(list(headers.items()), "/")
    except (RemoteProtocolError, ValueError) as error:
        raise Refused(400, "invalid_handshake", f"The handshake is not valid: {error}") from None
    return handshake.send(AcceptConnection())


class _Session:
    def __init__(self, service: Service, scope: Scope, frames: Frames) -> None:
        self._service = service
        self._frames = frames
        self._lanes = Lanes()
        self._expiry = time.monotonic() + LIFETIME
        headers = [pair for pair in scope["headers"] if not pair[0].startswith(_OF_ONE_REQUEST)]
        self._scope: Scope = {
            "headers": [*headers, (b"content-type", b"application/json")],
            "query_string": b"",
            HANG_UP: lambda: frames.listener,
        }

    @property
    def _limits(self) -> Limits:
        return self._service.current.gateway.settings.limits

    async def run(self) -> None:
        ending: _Ending | None = None
        self._service.after_draining.add(self._frames.stir)
        try:
            while ending is None:
                ending = await self._wait() or await self._serve()
        finally:
            self._service.after_draining.discard(self._frames.stir)
            self._lanes.clear()
            code, reason = ending or (CloseReason.INTERNAL_ERROR, "")
            await self._frames.close(code, reason, self._limits.send_timeout)

    async def _wait(self) -> _Ending | None:
        """Until a message begins."""
        while not self._frames.listener.done():
            if self._service.current.responder.closed and not self._frames.ready:
                return _STOPPING
            if (left := self._expiry - time.monotonic()) <= 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._limits.send_timeout):
                        await self._frames.send([EXPIRED])
                return CloseReason.NORMAL_CLOSURE, "The connection has reached its age limit."
            if self._frames.ready:
                return None
            try:
                async with asyncio.timeout(min(left, idle := self._limits.idle_timeout)):
                    await self._frames.stirred()
            except TimeoutError:
                if idle < left:
                    return CloseReason.NORMAL_CLOSURE, "It was idle (limits.idle_timeout)."
        return CloseReason.NORMAL_CLOSURE, ""

    async def _serve(self) -> _Ending | None:
        generation = self._service.current
        turn = Turn(self._lanes, generation.gateway)
        bridge = _Bridge(self._frames, turn)
        # As over HTTP, each request has a task of its own, and so its own context variables.
        await asyncio.create_task(
            generation.responder.respond(turn.operation(), self._scope, bridge.receive, bridge.send)
        )
        if bridge.status in (401, 403) and not turn.parsed:
            return CloseReason.POLICY_VIOLATION, "The handshake's headers are no longer accepted."
        if bridge.unread:
            return CloseReason.POLICY_VIOLATION, "A message was left unfinished."
        if not bridge.answered:
            return CloseReason.POLICY_VIOLATION, "A reply was left unread (limits.send_timeout)."
        return None


class _Bridge:
    """One message and its reply, as the responder knows them from HTTP."""

    def __init__(self, frames: Frames, turn: Turn) -> None:
        self._frames = frames
        self._turn = turn
        self.status = 0
        self.unread = True
        self.answered = False

    async def receive(self) -> Message:
        if (part := await self._frames.receive()) is None:
            return {"type": "http.disconnect"}
        data, self.unread = part
        return {"type": "http.request", "body": data, "more_body": self.unread}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self._turn.note(message["headers"])
            return
        if data := message["body"]:
            turn = self._turn
            await self._frames.send(
                turn.events(data) if self.status == 200 else [turn.error(self.status, data)]
            )
        self.answered = not message.get("more_body")
