"""A long-lived connection to one server, which mends itself.

One task owns the session. It lists the tools whenever there is doubt, and at intervals; a listing
that fails is the one sign of a dead or hung server, and leads to a new session. Tools stay on
offer while that is tried, and are withdrawn only if it fails. A call that may have reached the
server is never sent again.
"""

from __future__ import annotations

import asyncio
import contextvars
import importlib
import random
import time
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio
import structlog

from proxy.config.mcp import McpServerSettings
from proxy.core.request import Json
from proxy.mcp.tools import LinkFailed, Listed, Outcome, Server, SessionExpired
from proxy.telemetry.metrics import MCP_SERVER_UP
from proxy.telemetry.presence import Presence

if TYPE_CHECKING:
    from proxy.mcp.session import Session

log = structlog.get_logger(__name__)

_RELIST_SECONDS = (0.1, 30.0)  # The least and the most time between two listings.
_BACKOFF_SECONDS = (0.25, 30.0)
_STEADY_SECONDS = 10.0
_IDLE_SECONDS = 300.0


class Connection:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.tools: tuple[Listed, ...] = ()
        """The last listing. It outlasts an outage, so that other tools keep their names."""
        self.purpose: str | None = None
        self.error: str | None = "it is still starting"
        self.tried = asyncio.Event()
        """Set once the first attempt to connect has ended, either way."""
        self.calls = 0
        self.last_used = time.monotonic()
        self._session: Session | None = None
        self._settled = asyncio.Event()  # Clear while a lost session is being replaced.
        self._doubt = asyncio.Event()
        self._sending: set[asyncio.Task[Outcome]] = set()
        self._up = Presence(MCP_SERVER_UP, server.label) if server.caller is None else None
        # The SDK shields its clean-up from a scope's cancellation, but not from a task's.
        self._scope = anyio.CancelScope()
        # A fresh context, or the task would keep the trace and log fields of some request.
        self.task = asyncio.create_task(self._run(), context=contextvars.Context())

    def close(self) -> None:
        """Begin to close. `task` ends when the session, and any child process, is gone."""
        self._scope.cancel()
        if self._up:
            self._up.close()

    async def call(self, name: str, arguments: Json, timeout: float) -> Outcome:
        self.calls += 1
        # A cancelled call takes seconds to end if the server is too stuck to be told of it.
        sending = asyncio.create_task(self._deliver(name, arguments))
        self._sending.add(sending)
        sending.add_done_callback(self._sending.discard)
        try:
            async with asyncio.timeout(timeout):
                return await asyncio.shield(sending)
        except TimeoutError:
            self._doubt.set()
            text = f"The tool timed out after {timeout:.3g} seconds. It may have had its effect."
            return Outcome(text, "timeout")
        except LinkFailed:
            self._doubt.set()
            text = "The connection to the tool's server was lost. The call may have had its effect."
            return Outcome(text, "connection_lost")
        finally:
            sending.cancel()
            self.calls -= 1
            self.last_used = time.monotonic()

    async def _deliver(self, name: str, arguments: Json) -> Outcome:
        try:
            return await self._send(name, arguments)
        except SessionExpired:
            return await self._send(name, arguments)

    async def _send(self, name: str, arguments: Json) -> Outcome:
        await self._settled.wait()
        if (session := self._session) is None:
            return Outcome("The tool's server is unavailable. The call was not run.", "unavailable")
        try:
            outcome = await session.call(name, arguments)
        except LinkFailed:
            if session is self._session:  # Later calls wait until the listing has told.
                self._settled.clear()
                self._doubt.set()
            raise
        # Some servers answer a stale session with a 400, and a login may have ended.
        if outcome.error in ("protocol_error", "unauthorized"):
            self._doubt.set()
        return outcome

    async def _run(self) -> None:
        error = "the connection was closed"
        try:
            with self._scope:
                await asyncio.to_thread(importlib.import_module, "proxy.mcp.session")
                delay = 0.0
                while not self._abandoned():
                    started = time.monotonic()
                    await self._connect()
                    if self.error is None and time.monotonic() - started > _STEADY_SECONDS:
                        delay = 0.0
                    await asyncio.sleep(delay * random.uniform(0.75, 1))
                    delay = min(max(2 * delay, _BACKOFF_SECONDS[0]), _BACKOFF_SECONDS[1])
        except Exception as fault:
            log.exception("mcp client failed", server=self.server.label)
            error = f"the MCP client failed with {type(fault).__name__}"
        finally:
            self._settle(None, error)

    async def _connect(self) -> None:
        """Hold one session for as long as it lasts, or record why there is none."""
        from proxy.mcp.session import open_session

        settings = self.server.settings
        failures: list[str] = []
        with anyio.move_on_after(settings.connect_timeout) as deadline:
            for kind, legacy in _attempts(settings):
                try:
                    async with open_session(self.server, kind, legacy, self._doubt.set) as session:
                        await self._list(session)
                        deadline.deadline = float("inf")
                        await self._watch(session)
                    return
                except LinkFailed as error:
                    if deadline.deadline == float("inf"):
                        log.warning("mcp server lost", server=self.server.label, error=str(error))
                        return
                    failures.append(str(error))
        failures.append(f"it did not answer within {settings.connect_timeout:g} seconds")
        if failures[0] != self.error:
            log.warning("mcp server unavailable", server=self.server.label, error=failures[0])
        self._settle(None, failures[0])

    async def _watch(self, session: Session) -> None:
        settings = self.server.settings
        log.info("mcp server connected", server=self.server.label, tools=len(self.tools))
        try:
            while not self._abandoned():
                await asyncio.sleep(_RELIST_SECONDS[0])
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._doubt.wait(), _RELIST_SECONDS[1])
                # A server that runs one thing at a time answers only after the call under way.
                with anyio.fail_after(max(settings.timeout, settings.connect_timeout)):
                    await self._list(session)
        finally:
            self._session = None
            self._settled.clear()
            self._report()

    async def _list(self, session: Session) -> None:
        self._doubt.clear()
        tools, self.purpose = await session.list_tools(), session.purpose
        if tools != self.tools:  # Lower stages cache what they derive from the same objects.
            self.tools = tools
            if faults := {each.tool.name[:100]: each.fault for each in tools if each.fault}:
                log.warning("mcp tools withheld", server=self.server.label, tools=faults)
        self._settle(session, None)

    def _settle(self, session: Session | None, error: str | None) -> None:
        self._session, self.error = session, error
        self._settled.set()
        self.tried.set()
        self._report()

    def _report(self) -> None:
        if self._up:
            self._up.set(self._session is not None)

    def _abandoned(self) -> bool:
        """Only a caller's own connection expires."""
        idle = not self.calls and time.monotonic() - self.last_used > _IDLE_SECONDS
        return idle and self.server.caller is not None


def _attempts(settings: McpServerSettings) -> list[tuple[str, bool]]:
    """The transports to try in turn, each with whether to skip the probe for the 2026 revision."""
    if settings.url is None:
        # Some old servers exit when they get the probe.
        return [("stdio", True)] if settings.legacy else [("stdio", False), ("stdio", True)]
    attempts = [("http", settings.legacy), ("sse", True)]
    if settings.transport != "auto":
        return [attempt for attempt in attempts if attempt[0] == settings.transport]
    return attempts[::-1] if urlsplit(settings.url).path.rstrip("/").endswith("/sse") else attempts
