"""The calls that the proxy answers in one reply, from the checks to the audit line.

Every call gets exactly one outcome, and runs at most once. What cannot run is answered with an
error that the model can act on.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import msgspec
import structlog

from proxy import Call, Context, Request, ToolRun
from proxy.mcp import Hub, Offered, Outcome, Toolset
from proxy.middleware.mcp.nulls import without_nulls
from proxy.middleware.mcp.pictures import Pictures
from proxy.middleware.mcp.runner import fault, run_call
from proxy.middleware.mcp.search import SERVER, Searcher
from proxy.middleware.mcp.transcript import Clipped
from proxy.schema.validation import TRUNCATED
from proxy.telemetry import tracing
from proxy.telemetry.metrics import MCP_TOOL_CALLS, MCP_TOOL_DURATION

log = structlog.get_logger(__name__)

_UNREAD = "The call was not run. Read the tool's definition, and call it again if it fits."


@dataclass(slots=True)
class Ticket:
    call: Call
    server: str
    offer: Offered | None
    approval_id: str | None = None
    task: asyncio.Task[None] | None = None
    result: Clipped | None = None
    only_looks: bool = False
    """It is a search, or stands for one: a call to a tool that the model had not seen."""

    @property
    def arguments(self) -> str:
        """As they are checked and sent. The call itself stays as the model wrote it."""
        schema = self.offer.tool.parameters if self.offer else None
        return without_nulls(schema, self.call.arguments.strip() or "{}")

    @property
    def waiting(self) -> bool:
        return self.task is None and self.result is None

    @property
    def is_search(self) -> bool:
        return self.offer is not None and self.offer.server is SERVER

    @property
    def needs_approval(self) -> bool:
        return self.waiting and self.offer is not None and self.offer.ask


class Dispatcher:
    def __init__(
        self,
        hub: Hub,
        context: Context,
        toolset: Toolset,
        request: Request,
        searcher: Searcher | None,
        pictures: Pictures | None,
    ) -> None:
        settings = context.config.middleware.mcp
        self._run_call = partial(run_call, hub, context, request)
        self._toolset = toolset
        self._searcher = searcher
        self._pictures = pictures
        self._request = request
        self._max_chars = settings.max_result_chars
        self._clients = {tool.name for tool in request.tools}
        self._left = settings.max_calls
        if request.mcp.max_calls is not None:
            self._left = min(self._left, request.mcp.max_calls)
        self._deadline = time.monotonic() + settings.max_seconds
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def spent(self) -> bool:
        return self._left <= 0 or time.monotonic() >= self._deadline

    def claims(self, name: str) -> bool:
        """A call to a tool that nobody has is the client's to correct, if it expects calls."""
        if name in self._clients:
            return False
        return name in self._toolset.offered or name in self._toolset.withheld or not self._clients

    def admit(self, call: Call, complete: bool, allowed: bool) -> Ticket:
        """Check a call. The ticket is left waiting if it may run."""
        offer = self._toolset.offered.get(call.name)
        server = offer.server.label if offer else self._toolset.withheld.get(call.name, "")
        ticket = Ticket(call, server, offer)
        definition = self._searcher and self._searcher.unread(call.name)
        ticket.only_looks = ticket.is_search or bool(definition)
        if offer is None or not allowed:
            self.refuse(ticket, "not_offered", f"No tool named {call.name} is available")
        elif definition:
            self._conclude(ticket, Outcome(f"{_UNREAD}\n{definition}", "not_loaded"), 0.0)
        elif not complete:
            why = fault(offer, ticket.arguments)
            self.refuse(ticket, "incomplete", f"The arguments are invalid: {why or TRUNCATED}")
        elif self.spent:
            self.refuse(ticket, "over_budget", "The limit on tool use is reached")
        elif why := fault(offer, ticket.arguments):
            self.refuse(ticket, "invalid_arguments", f"The arguments are invalid: {why}")
        else:
            self._left -= 1
        return ticket

    def refuse(self, ticket: Ticket, error: str, why: str) -> None:
        self._conclude(ticket, Outcome(f"{why.rstrip('.')}. The call was not run.", error), 0.0)

    def start(self, ticket: Ticket) -> None:
        assert ticket.offer is not None and ticket.waiting
        if time.monotonic() >= self._deadline:
            self.refuse(ticket, "over_budget", "The time for tool use is over")
            return
        ticket.task = asyncio.create_task(self._run(ticket, ticket.offer))
        self._tasks.append(ticket.task)

    def follow(self, ticket: Ticket, result: Callable[[], Awaitable[Clipped]]) -> None:
        """In place of running a call, wait for the `result` of an earlier attempt's run."""

        async def wait() -> None:
            ticket.result = await result()
            log.info("mcp result reused", request_id=self._request.id, call_id=ticket.call.id)

        ticket.task = asyncio.create_task(wait())
        self._tasks.append(ticket.task)

    def charge(self) -> None:
        """Count a call that an earlier attempt has made."""
        self._left -= 1

    async def aclose(self) -> None:
        """Cancel what still runs. The SDK tells the server, and bounds its wait for that."""
        if running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running)
        for task in self._tasks:
            if not task.cancelled():
                task.exception()  # Several may have failed, and the reply has ended with the first.

    async def _run(self, ticket: Ticket, offer: Offered) -> None:
        started = time.monotonic()
        outcome = Outcome("The call was cancelled.", "cancelled")
        with tracing.tool_span(_labels(offer)[0], ticket.call) as span:
            try:
                arguments = msgspec.json.decode(ticket.arguments)
                run = ToolRun(offer.server.label, offer.name, arguments, self._request.caller)
                approved = ticket.approval_id is not None
                if self._searcher and ticket.is_search:
                    outcome = await self._searcher.run(offer.name, arguments)
                else:
                    outcome = await self._run_call(offer, run, approved, self._deadline)
                if self._pictures and outcome.pictures:
                    outcome = await self._pictures.keep(outcome)
            finally:
                seconds = time.monotonic() - started
                MCP_TOOL_DURATION.labels(_labels(offer)[0]).observe(seconds)
                result = self._conclude(ticket, outcome, seconds)
                tracing.record_result(span, result.text, outcome.error)

    def _conclude(self, ticket: Ticket, outcome: Outcome, seconds: float) -> Clipped:
        # Few templates can show that a result is an error, so its text says so.
        text = outcome.text[: self._max_chars]
        prefix = "Error: " if outcome.error and not text.lower().startswith("error") else ""
        size = len(prefix) + len(outcome.text)
        ticket.result = Clipped(ticket.call.id, prefix + text, size, outcome.error is not None)
        MCP_TOOL_CALLS.labels(*_labels(ticket.offer), outcome.error or "ok").inc()
        log.info(
            "mcp tool call",
            request_id=self._request.id,
            caller=self._request.caller.name or self._request.caller.id,
            server=ticket.server,
            tool=ticket.offer.name if ticket.offer else ticket.call.name[:100],
            call_id=ticket.call.id,
            approval_id=ticket.approval_id,
            outcome=outcome.error or "ok",
            seconds=round(seconds, 3),
            result_chars=len(outcome.text),
        )
        return ticket.result


def _labels(offer: Offered | None) -> tuple[str, str]:
    """The server and the tool, for metrics. Names that a request or a model chose are left out."""
    if offer is None or offer.server.allowlist:
        return "other", "other"
    return offer.server.label, offer.name
