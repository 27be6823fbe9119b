"""Rounds of generation and tool use, joined into one stream with one `Finish`.

A round is followed by another only if all its calls were the proxy's and all have results. A tool
that is not read-only starts only once its round has ended well. Every `McpCall` gets its
`McpResult`, unless the stream fails or is closed, which cancels the tools that still run.
The rounds that an earlier attempt at the request has recorded come first, and run nothing.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

import structlog

from proxy import (
    Call,
    Event,
    Finish,
    FinishReason,
    McpCall,
    ProxyError,
    Request,
    Stream,
    TextDelta,
    ThoughtDelta,
    Unavailable,
)
from proxy.mcp import Toolset
from proxy.middleware.mcp import approvals, hidden, shown
from proxy.middleware.mcp.approvals import Answered
from proxy.middleware.mcp.dispatcher import Dispatcher, Ticket
from proxy.middleware.mcp.journal import Step
from proxy.middleware.mcp.output import Output
from proxy.middleware.mcp.recorder import Recorder
from proxy.middleware.mcp.rounds import Rounds
from proxy.middleware.mcp.transcript import Clipped, Transcript
from proxy.store import Store

log = structlog.get_logger(__name__)

_CUT_SHORT = ("length", "content_filter")


@dataclass
class Execution:
    request: Request
    toolset: Toolset
    dispatcher: Dispatcher
    rounds: Rounds
    store: Store
    recorder: Recorder
    _finished: bool = False
    _stream: Stream | None = None
    _unreported: list[Clipped] = field(default_factory=list)
    _warnings: list[str] = field(default_factory=list)

    async def open(self) -> Stream:
        """Start the first round before answering, so that its errors get a real HTTP status."""
        offers = self.toolset.offered.items()
        allows = self.request.tool_choice.allows
        recorded = await self.recorder.recall(any(allows(k) and not x.read_only for k, x in offers))
        answered = await approvals.redeem(self.store, self.request, self.toolset)
        stream = Stream(self._events(answered, recorded)).on_close(self._aclose)
        stream.caught_up = lambda: self._stream is not None and self._stream.caught_up()
        stream.warnings = self._warnings = self.recorder.warnings
        if not (answered or recorded):
            try:
                self._stream = await self.rounds.start()
            except BaseException:
                await stream.aclose()
                raise
            stream.warnings += self._stream.warnings
        return stream

    async def _aclose(self) -> None:
        try:
            if self._stream:
                await self._stream.aclose()
        finally:
            await self.dispatcher.aclose()
            await self.recorder.aclose(self._finished)

    async def _events(
        self, answered: list[Answered], recorded: list[Step]
    ) -> AsyncIterator[list[Event]]:
        yield [*self.toolset.listings, *self._act_on(answered)]
        tickets = [each.ticket for each in answered]
        output: Output | None = None
        reason: FinishReason | None = None
        # Without MCP calls between them, the texts of all rounds make one message.
        one_message = not self.request.mcp.visible and self.request.constraint is None
        try:
            while True:
                for ticket in tickets:
                    yield await self._collect(ticket)
                if tickets and not reason:
                    searched = all(ticket.only_looks for ticket in tickets)
                    self.rounds.advance(self.dispatcher.spent, searched)
                    self._stream = None if recorded else await self.rounds.resume()
                yield self._report()
                if reason or not (recorded or self._stream):
                    break
                needs_break = one_message and output is not None and output.ends_mid_line
                output = Output(self.dispatcher, self.rounds.choice, needs_break)
                if self._stream is None:
                    yield self._replay(recorded.pop(0), output)
                    tickets = output.tickets
                    continue
                async with self._stream as stream:
                    self._warnings += [x for x in stream.warnings if x not in self._warnings]
                    async for events in stream:
                        yield output.feed(events)
                tickets, reason = output.tickets, self._end_round(output)
                yield await self._dispatch(output, cut_short=reason in _CUT_SHORT)
        except ProxyError:
            yield self._report()
            raise
        await self._remember(output.client_calls if output else [])
        stop = output.finish.stop if output and output.finish and reason == "stop" else None
        self._finished = True
        yield [self.rounds.finish(reason or "length", stop)]

    def _act_on(self, answered: list[Answered]) -> list[Event]:
        for approval, ticket, first in answered:
            if not first:
                self.recorder.follow(ticket, approval.id)
            elif approval.approved:
                self.dispatcher.start(ticket)
            else:
                why = f": {approval.reason}" if approval.reason else ""
                self.dispatcher.refuse(ticket, "declined", f"The user declined this call{why}")
            if first:
                self.recorder.keep(approval.id, ticket)
            self.rounds.transcript.entries.append(ticket.call)
        return [McpCall(x.ticket.server, x.ticket.call, x.approval.id) for x in answered]

    def _replay(self, step: Step, output: Output) -> list[Event]:
        """A recorded round, as if the model had just written it."""
        written = ThoughtDelta(step.thought), TextDelta(step.text)
        events = output.feed([delta for delta in written if delta.text])
        output.tickets += map(self.recorder.replay, step.calls)
        self.rounds.record(output.items(), Finish("tool_calls", step.usage))
        return [*events, *(McpCall(ticket.server, ticket.call) for ticket in output.tickets)]

    def _end_round(self, output: Output) -> FinishReason | None:
        """The reason to end the reply, or None if it goes on."""
        assert output.finish is not None
        if output.compacted:  # The client's next history will begin like this too.
            self.request = replace(self.request, items=output.compacted)
            self.rounds.transcript = Transcript(output.compacted)
        self.rounds.record(output.items(), output.finish)
        reason = output.finish.reason
        if not output.tickets or reason in _CUT_SHORT:
            return reason
        if output.client_calls:
            return "tool_calls"
        asks = any(ticket.needs_approval for ticket in output.tickets)
        if asks or self.rounds.choice.mode == "none":
            return "stop"
        return "length" if self.rounds.tokens_left() == 0 else None

    async def _dispatch(self, output: Output, cut_short: bool) -> list[Event]:
        """Start the waiting calls. Returns the events of those that the client has not seen."""
        tickets = output.tickets
        # Asking comes first, so that a store that is down fails the reply before any side effect.
        events = [
            McpCall(ticket.server, ticket.call)
            if cut_short
            else await approvals.ask(self.store, self.request, ticket)
            for ticket in tickets
            if ticket.needs_approval
        ]
        for ticket in [] if cut_short else await self.recorder.record(output):
            tickets.append(ticket)
            self.rounds.transcript.entries.append(ticket.call)
            events.append(McpCall(ticket.server, ticket.call))
        for ticket in tickets:
            if ticket.waiting and cut_short:
                self.dispatcher.refuse(ticket, "cut_short", "The reply was cut short")
            elif ticket.waiting and not ticket.needs_approval:
                self.dispatcher.start(ticket)
        self.recorder.started()
        return list(events)

    async def _collect(self, ticket: Ticket) -> list[Event]:
        """Wait for a result. One that may yet be cut is reported once the model has taken it."""
        if ticket.task:
            # Unlike a plain await, this leaves cancelling to `_aclose`.
            await asyncio.wait([ticket.task])
            ticket.task.result()
        if ticket.result:
            self.rounds.transcript.entries.append(ticket.result)
            self._unreported.append(ticket.result)
        return self._report() if all(result.final for result in self._unreported) else []

    def _report(self) -> list[Event]:
        results, self._unreported = self._unreported, []
        return [result.event() for result in results]

    async def _remember(self, calls: list[Call]) -> None:
        reply = self.rounds.transcript.reply()
        if shown.is_all_shown(reply, calls, self.request):
            return
        try:
            await hidden.save(self.store, self.request, self.toolset, reply, calls)
        except Unavailable as error:
            # The tools have run and the reply is sent. Failing now would only invite a repeat.
            log.error("mcp rounds not stored", request_id=self.request.id, error=error.message)
