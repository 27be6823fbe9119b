"""One session with a server, through the official SDK. Importing this takes seconds.

Neither the SDK's types nor its exceptions reach the callers of this module. A session is opened and
closed by one task, as the SDK demands; any task may call through it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
import mcp_types as types
import structlog
from anyio.abc import ObjectReceiveStream
from mcp import Client
from mcp.client import MCPMessage, SendNext
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from opentelemetry import baggage, context
from pydantic_core import to_json

from proxy.core.request import Json
from proxy.mcp import bounds, listing
from proxy.mcp.intake import REFUSED
from proxy.mcp.results import flatten, render
from proxy.mcp.tools import CLIENT_NAME, LinkFailed, Listed, Outcome, Server, SessionExpired
from proxy.mcp.transports import Streams, Transport

log = structlog.get_logger(__name__)

_MAX_PAGES = 100
_MAX_ERROR_CHARS = 500
_RELISTEN_SECONDS = 5
_RETRY_SECONDS = 1
_REQUEST_GAP_SECONDS = 0.01
_CLIENT = types.Implementation(name=CLIENT_NAME, version=version("llm-edge-proxy"))


class Session:
    def __init__(self, client: Client, transport: Transport) -> None:
        self._client = client
        self._transport = transport
        self.used = False

    @property
    def purpose(self) -> str | None:
        """What the server says that it is for."""
        info = self._client.server_info
        return (info and info.description) or self._client.instructions

    async def list_tools(self) -> tuple[Listed, ...]:
        """Every page, sorted by name: servers may list in any order, and prompts must not vary."""
        found = listing.Listing()
        cursor: str | None = None
        followed = {cursor}
        for _ in range(_MAX_PAGES):
            page = await self._page(cursor)
            await found.add(page.tools)
            # An empty cursor is a cursor, but some older servers end with one. They answer it
            # with a page that came before, or with an error.
            if (cursor := page.next_cursor) in followed:
                return found.sorted()
            followed.add(cursor)
        raise LinkFailed(f"it lists more than {_MAX_PAGES} pages of tools")

    async def _page(self, cursor: str | None) -> types.ListToolsResult:
        try:
            return await self._client.list_tools(cursor=cursor)
        except (ConnectionClosedError, SessionNotFoundError):
            raise
        except MCPError as error:
            if error.code == types.METHOD_NOT_FOUND and not self._client.server_capabilities.tools:
                return types.ListToolsResult(tools=[])
            older = self._client.protocol_version not in MODERN_PROTOCOL_VERSIONS
            if cursor == "" and (older or error.code == types.INVALID_PARAMS):
                return types.ListToolsResult(tools=[])
        # A failure ends the session and its calls, which one refusal such as a 429 should not.
        await asyncio.sleep(_RETRY_SECONDS)
        return await self._client.list_tools(cursor=cursor)

    async def call(self, name: str, arguments: Json) -> Outcome:
        try:
            # A transport serializes in a task that all calls share, and would end with it.
            to_json(arguments)
        except ValueError as error:
            cause = str(error)[:_MAX_ERROR_CHARS]
            text = f"The arguments cannot be sent as JSON ({cause}). The call was not run."
            return Outcome(text, "invalid_arguments")
        self.used = True
        # The SDK would pass the caller's baggage on with the trace context.
        token = context.attach(baggage.clear())
        try:
            result = await self._client.call_tool(name, arguments)
        except SessionNotFoundError:
            raise SessionExpired("the session expired") from None
        except ConnectionClosedError:
            raise LinkFailed("the connection closed") from None
        except Exception as error:
            if why := self._transport.denial(error):  # It is advice for the operator.
                log.warning("mcp call not authorized", server=self._transport.label, error=why)
                return Outcome("The proxy is not authorized to use this tool.", "unauthorized")
            why = _explain(error, self._transport)
            if isinstance(error, MCPError) and error.code == REFUSED:
                return Outcome(f"The tool was called, but {why}.", "result_refused")
            return Outcome(f"The tool's server failed: {why}", "protocol_error")
        finally:
            context.detach(token)
        outcome = render(result)
        return replace(outcome, text=self._transport.mask_tokens(outcome.text))

    async def listen(self, on_doubt: Callable[[], None]) -> None:
        """From 2026 on, a server announces changes only to a client that has subscribed."""
        tools = self._client.server_capabilities.tools
        if self._client.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            return
        while tools and tools.list_changed:
            with suppress(Exception):
                async with self._client.listen(tools_list_changed=True) as changes:
                    on_doubt()  # Nothing is replayed, so a change may have been missed.
                    async for _ in changes:
                        on_doubt()
            on_doubt()
            await asyncio.sleep(_RELISTEN_SECONDS)


@asynccontextmanager
async def open_session(
    server: Server, kind: str, legacy: bool, on_doubt: Callable[[], None]
) -> AsyncIterator[Session]:
    """Connect over one transport. Any failure, in the body too, becomes `LinkFailed`.

    `on_doubt` is called when the tools may have changed or the link may be gone.
    """

    async def on_message(message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            on_doubt()

    transport, session = Transport(server), None
    streams = {"stdio": transport.stdio, "http": transport.http, "sse": transport.sse}[kind]()
    try:
        await transport.authorize()
        async with (
            Client(
                _watched(streams, transport, on_doubt),
                mode="legacy" if legacy else "auto",
                message_handler=on_message,
                client_info=_CLIENT,
                middleware=[_screen],
                cache=None,
                # The check comes after the tool has run, and would only hide what it did.
                validate_tool_results=False,
            ) as client,
            anyio.create_task_group() as tasks,
        ):
            session = Session(client, transport)
            tasks.start_soon(session.listen, on_doubt)
            yield session
            tasks.cancel_scope.cancel()
    except Exception as error:
        if denial := transport.denial(_first(error)):
            raise LinkFailed(denial) from None
        why = _explain(_first(error), transport)
        # Once calls have been made, a server's last words may quote their arguments.
        if transport.clue and not (session and session.used):
            why += f" ({transport.clue})"
        raise LinkFailed(why) from None


async def _screen(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """The SDK's middleware, which sees a result before it is validated."""
    result = await call_next(message)
    bounds.check(message.method, result)
    if message.method == "tools/list":
        return await listing.sift(result, message.context.protocol_version)
    return flatten(result)


@asynccontextmanager
async def _watched(
    streams: AbstractAsyncContextManager[Streams], transport: Transport, on_end: Callable[[], None]
) -> AsyncIterator[Streams]:
    async with streams as (source, sink):
        yield _Watched(source, transport, on_end), sink


@dataclass
class _Watched(ObjectReceiveStream[Any]):
    """A server's messages, with the held results put back. It reports their end, which the SDK
    keeps quiet until the next call."""

    source: AsyncIterator[Any]
    transport: Transport
    on_end: Callable[[], None]

    async def receive(self) -> Any:
        try:
            each = await anext(self.source)
        except (StopAsyncIteration, anyio.BrokenResourceError, anyio.ClosedResourceError):
            self.on_end()
            raise anyio.EndOfStream from None
        message = getattr(each, "message", None)
        if isinstance(message, types.JSONRPCResponse):
            self.transport.intake.restore(message)
        elif isinstance(message, types.JSONRPCError):  # The SDK puts it in a span.
            message.error.message = self.transport.redact(message.error.message)
        elif isinstance(message, types.JSONRPCRequest):
            # Each gets a task, which lasts until the server has read the answer.
            await asyncio.sleep(_REQUEST_GAP_SECONDS)
        return each

    async def aclose(self) -> None:
        """The source is its transport's to close."""


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _explain(error: BaseException, transport: Transport) -> str:
    """Only some messages are safe to repeat: others quote URLs, headers or whole replies."""
    if isinstance(error, ConnectionClosedError):
        error = error.__cause__ or LinkFailed("the connection closed")
    if isinstance(error, httpx2.ConnectError):
        return transport.redact(f"cannot connect: {error}")
    if isinstance(error, LinkFailed | MCPError | httpx2.DecodingError):
        return transport.redact(str(error))[:_MAX_ERROR_CHARS]  # Half a secret would not be found.
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    return type(error).__name__
