"""Runs an operation for one HTTP request: guard, decode, generate, encode.

A failure before the first byte is an HTTP status, also for a stream. A later one is the API's error
event, never a normal finish. The worker is freed before the last bytes are written.
"""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

import structlog
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from proxy.api import body
from proxy.api.connection import ClientGone, Connection
from proxy.api.guard import Guard
from proxy.api.operation import Exchange, Incoming, Operation, Service, encode
from proxy.config.settings import Settings
from proxy.core.errors import ProxyError, Unavailable
from proxy.core.events import Choice, Event, Finish, McpCall, Started
from proxy.middleware.fan_out import fan_out
from proxy.telemetry.visits import Visit

log = structlog.get_logger(__name__)


class Responder:
    def __init__(self, service: Service, settings: Settings) -> None:
        self._service = service
        self._settings = settings
        self._guard = Guard(settings.server)
        self._open: set[Connection] = set()
        self._closed = False
        self.draining = False

    async def drain(self) -> None:
        """Turn unready, then refuse new requests, and at the deadline end the open ones."""
        self.draining = True
        await asyncio.sleep(self._settings.server.shutdown_delay)
        self._closed = True
        await self._idle(self._settings.server.shutdown_timeout)
        for connection in self._open:
            connection.interrupt(_shutting_down())
        await self._idle(1)

    async def _idle(self, timeout: float) -> None:
        for _ in range(round(timeout / 0.05)):
            if not self._open:
                return
            await asyncio.sleep(0.05)

    async def respond(
        self, operation: Operation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        settings = self._settings
        request_id = secrets.token_hex(16)
        headers = {
            key.decode("latin-1"): value.decode("latin-1") for key, value in scope["headers"]
        }
        connection = Connection(receive, send, request_id, settings.server, settings.limits)
        exchange = None
        held: list[Event] = []
        self._open.add(connection)
        with Visit(request_id, operation.method, operation.path, headers) as visit:
            try:
                incoming = await self._read(operation, request_id, scope, headers, connection)
                async with connection.watched():
                    outcome = await operation.handle(incoming)
                    del incoming  # A long stream need not keep its body.
                    if isinstance(outcome, Exchange):
                        exchange = outcome
                        last = await self._run(exchange, connection, visit, held)
                    else:
                        last = encode(outcome)
                await (connection.end(last) if connection.streamed else connection.reply(200, last))
            except ClientGone as error:
                visit.fail(error)
            except Exception as cause:
                failure = _for_client(
                    cause, {**operation.fields, **(exchange.fields if exchange else {})}
                )
                visit.fail(failure)
                if exchange is not None and connection.committed:
                    await connection.end(await exchange.encoder.fail(failure))
                else:
                    data = encode(operation.error_body(failure))
                    # The official SDKs resend a request that failed, which would run tools again.
                    retry = not any(type(event) is McpCall for event in held)
                    await connection.reply(failure.status, data, retry=retry)
            finally:
                connection.close()
                self._open.discard(connection)

    async def _read(
        self,
        operation: Operation,
        request_id: str,
        scope: Scope,
        headers: Mapping[str, str],
        connection: Connection,
    ) -> Incoming:
        if self._closed:
            raise _shutting_down()
        caller = self._guard.admit(operation.method, headers)
        data = await connection.read(headers.get("content-length", ""))
        parsed = body.parse(data, self._settings.limits) if operation.method == "POST" else {}
        query = QueryParams(scope["query_string"]) if scope["query_string"] else {}
        return Incoming(request_id, caller, parsed, scope["path_params"], query)

    async def _run(
        self, exchange: Exchange, connection: Connection, visit: Visit, held: list[Event]
    ) -> bytes:
        """Generate and write the reply, but for its last bytes, which are returned.

        The events of an unstreamed reply gather in `held`.
        """
        body.check(exchange.requests, self._settings.limits)
        visit.model = exchange.requests[0].model
        connection.warn(exchange.warnings)
        connection.streamed = exchange.streamed
        encoder = exchange.encoder
        async with await fan_out(exchange.requests, self._service.generate) as stream:
            connection.warn(stream.warnings)
            unseen = True  # No token has gone out yet, and the first never waits.
            async for events in stream:
                last = events[-1]
                if type(last) is Finish:
                    visit.usage += last.usage
                if not exchange.streamed:
                    held += events
                elif type(last) is Finish and type(events[0]) is not Choice:
                    connection.hold(encoder.feed(events))  # It shares the last write.
                elif data := encoder.feed(events):
                    await connection.write(data, urgent=unseen)
                    unseen = unseen and type(last) is Started
        return await encoder.end() if exchange.streamed else encode(await encoder.fold(held))


@dataclass(frozen=True)
class Endpoint:
    """An operation as an ASGI application."""

    responder: Responder
    operation: Operation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.responder.respond(self.operation, scope, receive, send)


def _shutting_down() -> Unavailable:
    return Unavailable("The server is shutting down.", code="shutting_down")


def _for_client(error: Exception, fields: Mapping[str, str]) -> ProxyError:
    if not isinstance(error, ProxyError):
        log.exception("request failed unexpectedly")
        return ProxyError("The proxy failed. Its log has the cause, under this x-request-id.")
    if error.param is not None:
        error.param = fields.get(error.param, error.param)
    return error
