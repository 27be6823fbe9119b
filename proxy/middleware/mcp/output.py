"""One round's events, sorted into what the client sees and what the proxy takes on itself."""

from proxy import (
    Call,
    CallDelta,
    CallEnd,
    CallStart,
    Compacted,
    Event,
    Finish,
    Item,
    McpCall,
    RoundBreak,
    Text,
    TextDelta,
    Thought,
    ThoughtDelta,
    ToolChoice,
)
from proxy.middleware.mcp.dispatcher import Dispatcher, Ticket


class Output:
    def __init__(self, dispatcher: Dispatcher, choice: ToolChoice, needs_break: bool) -> None:
        """`needs_break` parts this round's text from an earlier round's, in the same message."""
        self._dispatcher = dispatcher
        self._choice = choice
        self._needs_break = needs_break
        self._thought: list[str] = []
        self._text: list[str] = []
        self._ours = False
        self.tickets: list[Ticket] = []
        self.client_calls: list[Call] = []
        self.finish: Finish | None = None
        self.compacted: tuple[Item, ...] | None = None
        """What the round went on from, if a summary took the conversation's place."""

    def feed(self, events: list[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if type(event) is TextDelta:
                if self._needs_break:
                    self._needs_break = False
                    passed.append(RoundBreak())
                self._text.append(event.text)
            elif type(event) is ThoughtDelta:
                self._thought.append(event.text)
            elif type(event) is Finish:
                self.finish = event
                continue
            elif isinstance(event, CallStart | CallDelta | CallEnd):
                passed += self._sort(event)
                continue
            elif type(event) is Compacted:
                self.compacted = event.items
            passed.append(event)
        return passed

    @property
    def ends_mid_line(self) -> bool:
        """Whether the reply's text so far lacks white space at its end."""
        return bool(self.text[-1:].strip()) if self._text else self._needs_break

    @property
    def thought(self) -> str:
        return "".join(self._thought)

    @property
    def text(self) -> str:
        return "".join(self._text)

    def items(self) -> list[Item]:
        """The round as one turn. The client's calls go last, as their results will."""
        thought, text = self.thought, self.text
        return [
            *([Thought(thought)] if thought else []),
            *([Text("assistant", text)] if text else []),
            *(ticket.call for ticket in self.tickets),
            *self.client_calls,
        ]

    def _sort(self, event: CallStart | CallDelta | CallEnd) -> list[Event]:
        if isinstance(event, CallStart):
            self._ours = self._dispatcher.claims(event.name)
        if not isinstance(event, CallEnd):
            return [] if self._ours else [event]
        if not self._ours:
            self.client_calls.append(event.call)
            return [event]
        # The stage that enforces the choice may be off, and an excluded call must never run.
        allowed = self._choice.allows(event.call.name) and (
            self._choice.parallel or not self.tickets
        )
        ticket = self._dispatcher.admit(event.call, event.complete, allowed)
        self.tickets.append(ticket)
        if ticket.needs_approval:
            return []
        if ticket.waiting and ticket.offer and ticket.offer.read_only:
            self._dispatcher.start(ticket)
        return [McpCall(ticket.server, ticket.call)]
