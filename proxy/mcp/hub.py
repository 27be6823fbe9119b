"""Every connection to an MCP server, and which of them a request may use.

Configured servers share one connection among all callers. A connection that carries a caller's
headers, or goes to a request's own URL, is that caller's alone: no session, cookie or listing
passes between callers. Only the configuration can name a command.

A hub belongs to one configuration, and its connections may outlive it. So a server's policy is read
from the hub's `Server`, and never from the connection's.
"""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import structlog

from proxy.config.mcp import McpServerSettings, McpSettings, check_header_name, check_header_value
from proxy.config.parts import Keep, Parts, without
from proxy.core.errors import ConfigError, Forbidden, InvalidRequest, Overloaded
from proxy.core.events import McpListed
from proxy.core.request import Caller, Json, McpSource, Request
from proxy.mcp.allowlist import LEADS_OUTSIDE, Allowlist
from proxy.mcp.catalog import Attached, Offered, Toolset, build_toolset, idle_rules, policy
from proxy.mcp.connection import Connection
from proxy.mcp.tools import Outcome, Server

log = structlog.get_logger(__name__)

_MAX_PRIVATE_CONNECTIONS = 256
_MAX_SOURCES = 32
_START_GRACE_SECONDS = 10.0
_POLICY = (
    *("allow", "ask", "deny", "aliases", "attach", "defer", "description", "required"),
    "forward_headers",
)
"""The keys that can change without a new connection."""


@dataclass(slots=True)
class _Lasting:
    """What the hubs of all configurations share."""

    private: dict[Hashable, Connection] = field(default_factory=dict)
    tasks: set[asyncio.Task[None]] = field(default_factory=set)
    serving: bool = False

    async def aclose(self) -> None:
        for connection in self.private.values():
            connection.close()
        if self.tasks:
            await asyncio.wait(self.tasks)


class Hub:
    def __init__(self, settings: McpSettings, keep: Keep | None = None) -> None:
        """With `keep`, the connections are its owner's to close."""
        self._own = Parts()
        self._keep = keep or self._own.keep
        self._lasting = self._keep("mcp", _Lasting, close=_Lasting.aclose)
        self.configured = bool(settings.servers or settings.allowed_urls)
        """Whether any request could reach a server."""
        self._servers = {label: Server(label, each) for label, each in settings.servers.items()}
        self._always = {
            label: McpSource(label)
            for label, each in settings.servers.items()
            if each.attach == "always"
        }
        self._allowlist = Allowlist(settings.allowed_urls)
        self._shared: dict[str, Connection] = {}
        self._private, self._tasks = self._lasting.private, self._lasting.tasks
        self._urls = settings.allowed_urls
        self._grace_ends = 0.0
        self._latest: deque[tuple[object, Toolset]] = deque(maxlen=8)
        self._reviewed: dict[str, object] = {}

    async def start(self) -> None:
        """Begin to connect, and wait for the required servers only. After a reload the wait for
        the others is here too, since the hub before this one serves meanwhile."""
        for label, server in self._servers.items():
            link = without(server.settings, *_POLICY)
            build = partial(self._open, server)
            self._shared[label] = self._keep(("mcp", label), build, link, Connection.close)
            if server.settings.deny or server.settings.ask:
                review = asyncio.create_task(self._review_once_tried(label))
                self._tasks.add(review)
                review.add_done_callback(self._tasks.discard)
        new = {label: each for label, each in self._shared.items() if not each.tried.is_set()}
        for label, connection in new.items():
            if self._servers[label].settings.required:
                await connection.tried.wait()
                if error := connection.error:
                    await self.aclose()
                    raise ConfigError(f"the required MCP server {label} is unavailable: {error}")
        self._grace_ends = time.monotonic() + _START_GRACE_SECONDS
        if self._lasting.serving:
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_GRACE_SECONDS):
                    for connection in new.values():
                        await connection.tried.wait()
            self._grace_ends = 0.0
        self._lasting.serving = True

    async def aclose(self) -> None:
        await self._own.aclose()

    async def status(self) -> list[McpListed]:
        """Each configured server, once it has been tried, with the tools that its policy allows."""
        statuses = []
        for label, each in self._shared.items():
            await each.tried.wait()
            sound = (listed.tool for listed in each.tools if not listed.fault)
            tools = [tool for tool in sound if policy(self._servers[label], tool.name) != "deny"]
            statuses.append(McpListed(label, () if each.error else tuple(tools), each.error))
        return statuses

    def idle_rules(self, label: str) -> list[str]:
        """A server's `deny` and `ask` patterns that match none of its tools, if it is up."""
        connection = self._shared[label]
        return [] if connection.error else [*idle_rules(self._servers[label], connection.tools)]

    async def _review_once_tried(self, label: str) -> None:
        await self._shared[label].tried.wait()  # Closing it ends the wait too.
        self._review(label)

    def _review(self, label: str) -> None:
        """Warn once of each listing."""
        connection = self._shared.get(label)
        if (
            connection
            and not connection.error
            and self._reviewed.get(label) is not connection.tools
        ):
            self._reviewed[label] = connection.tools
            for cause in self.idle_rules(label):
                log.warning("mcp rule has no effect", server=label, cause=cause)

    def concerns(self, request: Request) -> bool:
        """Whether any server could have a part in this request."""
        return bool(self._attached(request.caller) or request.mcp.sources or request.mcp.approvals)

    async def offer(self, request: Request) -> Toolset:
        asked = {source.label: source for source in request.mcp.sources}
        if len(asked) < len(request.mcp.sources):
            raise InvalidRequest("Two mcp tools have the same server_label.", param="tools")
        if len(asked) > _MAX_SOURCES:
            raise InvalidRequest(f"At most {_MAX_SOURCES} mcp tools are allowed.", param="tools")
        sources = self._attached(request.caller) | asked
        labels = [label for label in self._servers if label in sources]
        labels += [label for label in asked if label not in self._servers]
        servers = [self._resolve(sources[label], request.caller) for label in labels]
        attached = []
        for server, connection in [(server, self._connection(server)) for server in servers]:
            source = sources[server.label]
            if not connection.tried.is_set():
                # A slow server delays those who did not ask for it only just after the start.
                patient = server.label in asked or server.caller is not None
                grace = self._grace_ends - time.monotonic()
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if patient else grace):
                        await connection.tried.wait()
            error = connection.error
            if error and server.allowlist and LEADS_OUTSIDE in error:
                raise _bad_url(f"The server_url of {server.label!r} is refused: {LEADS_OUTSIDE}.")
            # What went wrong may name the operator's files and hosts, so it stays in the log.
            if error and connection.tried.is_set() and not server.allowlist:
                error = "the proxy's log has the cause"
            attached.append(Attached(server, source, connection.tools, error, connection.purpose))
        # Most requests get the same tools as a recent one.
        taken = {tool.name for tool in request.tools}
        taken.update(request.mcp.search.kinds if request.mcp.search else ())
        inputs = (attached, taken, request.mcp.can_ask)
        toolset = next((built for given, built in self._latest if given == inputs), None)
        if toolset is None:
            self._latest.appendleft((inputs, toolset := build_toolset(*inputs)))
            for label in labels:  # A server may have come up late, or changed its tools.
                self._review(label)
        return toolset

    async def call(self, offer: Offered, arguments: Json, seconds: float) -> Outcome:
        """Run a tool for at most `seconds`, or its server's timeout. Failures are outcomes."""
        try:
            connection = self._connection(offer.server)
        except Overloaded as error:
            return Outcome(error.message, "unavailable")
        timeout = min(seconds, offer.server.settings.timeout)
        return await connection.call(offer.name, arguments, timeout)

    def _attached(self, caller: Caller) -> dict[str, McpSource]:
        if (allowed := caller.mcp_servers) is None:
            return self._always
        return {label: source for label, source in self._always.items() if label in allowed}

    def _resolve(self, source: McpSource, caller: Caller) -> Server:
        allowed = caller.mcp_servers
        if allowed is not None and not (source.label in allowed and source.label in self._servers):
            raise Forbidden(
                f"The caller {caller.name} may not use the MCP server {source.label[:200]!r}. "
                f"It may use: {', '.join(sorted(allowed & self._servers.keys())) or 'none'}.",
                param="tools",
                code="mcp_server_not_allowed",
            )
        known = self._servers.get(source.label)
        if known and source.url in (None, known.settings.url):
            given = {name.lower(): value for name, value in source.headers.items()}
            headers = {
                name: value
                for name in known.settings.forward_headers
                if (value := given.get(name, caller.headers.get(name))) is not None
            }
            if not headers:
                return known
            return Server(known.label, known.settings, caller.id, _checked(headers))
        if source.url is None:
            raise InvalidRequest(
                f"There is no MCP server labelled {source.label!r}. "
                f"Known labels: {', '.join(self._servers) or 'none'}.",
                param="tools",
                code="unknown_mcp_server",
            )
        if known:
            raise _bad_url(
                f"The MCP server {source.label!r} is configured here with another address. "
                "Leave out server_url, or choose another server_label."
            )
        if not self._allowlist.allows(source.url):
            raise _bad_url(f"The server_url of {source.label!r} is not in mcp.allowed_urls.")
        settings = McpServerSettings(url=source.url)
        return Server(source.label, settings, caller.id, _checked(source.headers), self._allowlist)

    def _connection(self, server: Server) -> Connection:
        if server.caller is None:
            return self._shared[server.label]
        rules = self._urls if server.allowlist else self._shared[server.label]
        key = (server.caller, server.label, server.settings.url, server.headers, rules)
        connection = self._private.pop(key, None)
        if connection is None or connection.task.done():
            self._make_room()
            connection = self._open(server)
        self._private[key] = connection  # The most recently used comes last.
        connection.last_used = time.monotonic()
        return connection

    def _make_room(self) -> None:
        if len(self._private) < _MAX_PRIVATE_CONNECTIONS:
            return
        for key, connection in self._private.items():
            if connection.tried.is_set() and not connection.calls:
                self._private.pop(key).close()
                return
        raise Overloaded("Too many connections to MCP servers are in use. Try again shortly.")

    def _open(self, server: Server) -> Connection:
        connection = Connection(server)
        self._tasks.add(connection.task)
        connection.task.add_done_callback(self._tasks.discard)
        return connection


def _bad_url(message: str) -> InvalidRequest:
    return InvalidRequest(message, param="tools", code="mcp_url_not_allowed")


def _checked(headers: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    try:
        pairs = {check_header_name(name): check_header_value(headers[name]) for name in headers}
    except ValueError as error:
        raise InvalidRequest(f"Bad header for an MCP server: {error}.", param="tools") from None
    return tuple(sorted(pairs.items()))
