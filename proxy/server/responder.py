"""Runs an operation for one HTTP request: guard, decode, generate, encode.

A failure before the first byte is an HTTP status, also for a stream. A later one is the API's error
event, never a normal finish. The worker is freed before the last bytes are written.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import structlog
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from proxy.api import body, repeats
from proxy.api.logprobs import Bound
from proxy.api.operation import Errand, Exchange, Incoming, Operation, encode
from proxy.app.fan_out import merge
from proxy.app.gateway import Gateway
from proxy.config.server import ServerSettings
from proxy.core.aside import aside
from proxy.core.burst import BURST
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.events import Choice, Event, Finish, McpCall, Started
from proxy.core.patrol import Patrol
from proxy.core.request import Caller
from proxy.server.budget import Budget, Share
from proxy.server.connection import CHUNKED, HANG_UP, ClientConnection, ClientGone, untrace
from proxy.server.guard import Guard
from proxy.telemetry.visits import Visit

log = structlog.get_logger("proxy.api")

_HELD = 256


class Responder:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._settings = settings = gateway.settings
        self._budget = gateway.parts.keep("budget", Budget)
        self.guard = Guard(settings.server, settings.callers)
        timeouts = settings.limits.send_timeout, settings.limits.receive_timeout
        self._open = Patrol[ClientConnection](
            min(settings.server.keep_alive_interval, *timeouts) / 8
        )
        self._ids: list[str] = []
        self.closed = False
        self.draining = False

    @property
    def busy(self) -> bool:
        return bool(self._open)

    def abandon(self) -> None:
        """Stop counting the requests that did not end even when they were interrupted."""
        self._open.clear()

    async def drain(self, server: ServerSettings) -> None:
        """Turn unready, then refuse new requests, and at the deadline end the open ones."""
        self.draining = True
        await asyncio.sleep(server.shutdown_delay)
        self.closed = True
        await self._idle(server.shutdown_timeout)
        for connection in self._open:
            connection.interrupt(_shutting_down())
        await self._idle(1)

    async def _idle(self, timeout: float) -> None:
        for _ in range(round(timeout / 0.05)):
            if not self._open:
                return
            await asyncio.sleep(0.05)

    def admit(self, method: str, headers: Mapping[str, str]) -> Caller:
        if self.closed:
            raise _shutting_down()
        return self.guard.admit(method, headers)

    async def respond(
        self, operation: Operation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        settings = self._settings
        BURST.note_request()
        if not self._ids:  # One system call serves many requests.
            self._ids = secrets.token_bytes(1024).hex(" ", 16).split()
        request_id = self._ids.pop()
        headers = {_name(k): v.decode("latin-1") for k, v in scope["headers"]}
        with Visit(request_id, operation.method, operation.path, headers) as visit:
            connection = ClientConnection(
                receive, send, visit.id, settings.server, settings.limits, scope.get(CHUNKED)
            )
            self._open.add(connection)
            share = Share(self._budget, settings.limits)
            reply = _Handling(operation, self._gateway, connection, visit, share)
            try:
                caller = self.admit(operation.method, headers)
                visit.caller = caller.name
                with connection:
                    work = await reply.receive(request_id, caller, scope)
                    connection.watch(scope.get(HANG_UP))
                    last = await work
                await BURST.pause()
                await (connection.end(last) if connection.streamed else connection.reply(200, last))
            except ClientGone as error:
                visit.error = error
                untrace(error)
            except Exception as error:
                await reply.fail(error)
                untrace(error)
            finally:
                share.release()
                connection.close()
                self._open.discard(connection)


@dataclass(slots=True)
class _Handling:
    operation: Operation
    gateway: Gateway
    connection: ClientConnection
    visit: Visit
    share: Share
    exchange: Exchange | None = None
    held: list[Event] = field(default_factory=list)
    """The events of an unstreamed reply that its encoder has not had."""
    called: bool = False
    """An MCP call was among those that it has had."""

    async def receive(self, request_id: str, caller: Caller, scope: Scope) -> Awaitable[bytes]:
        """Read the body, which a long stream need not keep, and give the work that answers it."""
        settings, posted = self.gateway.settings, self.operation.method == "POST"
        data = await self.connection.read(caller.headers.get("content-length", ""), self.share)
        body.note_weight(data, most_values=self.share.values)
        parse, limits = self.operation.parse, settings.limits
        parsed = await aside(repeats.parse, parse, data, limits, caller.id) if posted else {}
        query = QueryParams(scope["query_string"]) if scope["query_string"] else {}
        if settings.mcp.servers or settings.mcp.allowed_urls:
            caller = replace(caller, body=await body.likeness(data))
        incoming = Incoming(request_id, caller, parsed, scope.get("path_params", {}), query)
        if caller.name and (callers := self.gateway.callers) and posted:
            return callers.limit(caller.name, request_id, self._handle(incoming))
        return self._handle(incoming)

    async def _handle(self, incoming: Incoming) -> bytes:
        """Generate and write the reply, but for its last bytes, which are returned."""
        await BURST.pause()
        holding = body.HOLD.set(self.share.hold)
        exchange = await self.operation.handle(incoming)
        body.HOLD.reset(holding)  # A finished reply must not fail for want of room.
        del incoming
        if not isinstance(exchange, Exchange):
            return await (
                self._run(exchange) if isinstance(exchange, Errand) else aside(encode, exchange)
            )
        self.exchange = exchange
        connection, encoder = self.connection, exchange.encoder
        body.check(exchange.requests, self.gateway.settings.limits)
        self.visit.model = exchange.requests[0].model
        connection.streamed, connection.keep_alive = exchange.streamed, exchange.keep_alive
        connection.warn(exchange.warnings)
        await BURST.pause()
        first, *others = exchange.requests
        generate = exchange.generate or self.gateway.generate
        stream = await (merge(exchange.requests, generate, first.n) if others else generate(first))
        async with stream:
            await BURST.pause()
            connection.warn(told := stream.warnings.copy())
            interval, most = connection.interval, _HELD
            if first.sampling.logprobs is not None and exchange.copies:
                stream.pipe(Bound(self.gateway.settings.limits.logprobs, exchange.copies))
                most = 0
            unseen = exchange.streamed  # No token has gone out yet, and the first never waits.
            async for events in stream:
                last = events[-1]
                if type(last) is Finish:
                    self.visit.usages.append(last.usage)
                if not exchange.streamed:
                    self.held += events
                    if len(self.held) > most:
                        encoder.hold(self.held)
                        self.called, self.held = self._has_called(), []
                    continue
                data = encoder.feed(events)
                if type(last) is Finish and type(events[0]) is not Choice:
                    connection.add(data)  # It shares the last write.
                elif unseen or not interval or stream.caught_up() or connection.due():
                    if not connection.push(data):
                        await connection.flush()
                    unseen = unseen and (not data or type(last) is Started)
                else:
                    connection.add(data)
        if stream.warnings != told:  # A later round's.
            connection.warn([text for text in stream.warnings if text not in told])
        if exchange.streamed:
            return await encoder.end()
        return await aside(encode, await encoder.fold(self.held))

    def _has_called(self) -> bool:
        return self.called or any(type(event) is McpCall for event in self.held)

    async def _run(self, errand: Errand) -> bytes:
        self.visit.model = errand.model
        answer = await errand.run()
        self.visit.usages.append(answer.usage)
        self.connection.warn(answer.warnings)
        return encode(answer.body)

    async def fail(self, cause: Exception) -> None:
        operation, exchange = self.operation, self.exchange
        error = _for_client(cause, {**operation.fields, **(exchange.fields if exchange else {})})
        self.visit.error = error
        if exchange is not None and self.connection.committed:
            await self.connection.end(await exchange.encoder.fail(error))
        else:
            # The official SDKs resend a request that failed, which would run tools again.
            retry = not self._has_called()
            data = encode(operation.error_body(error))
            await self.connection.reply(error.status, data, retry=retry, after=error.retry_after)


@dataclass(frozen=True)
class OperationApp:
    """An operation as an ASGI application."""

    responder: Responder
    operation: Operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.responder.respond(self.operation, scope, receive, send)


@lru_cache(64)
def _name(header: bytes) -> str:
    """Open streams share the names of their headers."""
    return header.decode("latin-1")


def _shutting_down() -> Unavailable:
    return Unavailable("The server is shutting down.", code="shutting_down")


def _for_client(error: Exception, fields: Mapping[str, str]) -> ProxyError:
    if not isinstance(error, ProxyError):
        log.exception("request failed unexpectedly")
        return ProxyError("The proxy failed. Its log has the cause, under this x-request-id.")
    if error.param is not None:
        error.param = fields.get(error.param, error.param)
    return error
