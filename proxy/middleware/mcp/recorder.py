"""Keeps a reply's calls from running again when its request is sent again.

Rounds that an earlier attempt has recorded come back as tickets that only wait for their results.
"""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import msgspec

from proxy import Call, Unavailable
from proxy.middleware.mcp.dispatcher import Dispatcher, Ticket
from proxy.middleware.mcp.journal import Displaced, Journal, Made, Step
from proxy.middleware.mcp.outcomes import Outcomes
from proxy.middleware.mcp.output import Output

_UNRECORDED = "a retry of this request may run its MCP calls again: the store is unavailable"


class Recorder:
    def __init__(self, journal: Journal | None, outcomes: Outcomes, dispatcher: Dispatcher) -> None:
        """Without a `journal`, no request could be known for a repetition of this one."""
        self._journal = journal
        self._outcomes = outcomes
        self._dispatcher = dispatcher
        self._steps: list[Step] = []
        self._tickets: dict[str, Ticket] = {}
        """These two hold the rounds that are not recorded yet, since they ran no server's tool."""
        self._due: dict[str, Ticket] = {}
        self.warnings: list[str] = []

    async def recall(self, effects: bool) -> list[Step]:
        """`effects` says that a tool on offer is not read-only."""
        try:
            return await self._journal.recall() if self._journal else []
        except Unavailable:
            if effects:
                raise
            self._give_up()
            return []

    def follow(self, ticket: Ticket, key: str) -> Ticket:
        """Give a call the result that is, or will be, kept under `key`."""
        self._dispatcher.follow(ticket, partial(self._outcomes.wait, key, ticket.call.id))
        return ticket

    def replay(self, made: Made) -> Ticket:
        ticket = Ticket(made.call, made.server, None, only_looks=made.only_looks)
        self._dispatcher.charge()
        return self.follow(ticket, made.outcome)

    async def record(self, output: Output) -> list[Ticket]:
        """Record a round whose calls are about to start. If another attempt has got there first,
        none of them is left waiting, and its calls that this round lacks are returned."""
        if self._journal is None or not output.tickets:
            return []
        tickets = [ticket for ticket in output.tickets if not ticket.needs_approval]
        self._note(output, tickets)
        running = [x for x in tickets if (x.waiting or x.task) and not x.is_search]
        if not running:
            return []
        effects = any(ticket.offer and not ticket.offer.read_only for ticket in running)
        try:
            theirs = await self._journal.add(self._steps)
        except Displaced:
            if effects:
                raise
            return []
        except Unavailable:
            if effects and self._journal.attempt.may_repeat:
                raise
            self._give_up()
            return []
        self._due = {} if theirs else self._tickets
        self._steps, self._tickets = [], {}
        return self._adopt(tickets, theirs) if theirs else []

    def keep(self, key: str, ticket: Ticket) -> None:
        self._outcomes.keep(key, ticket)

    def started(self) -> None:
        """The calls that were recorded last are under way."""
        while self._due:
            self.keep(*self._due.popitem())

    async def aclose(self, answered: bool) -> None:
        await self._outcomes.aclose()
        if self._journal:
            with suppress(Unavailable):
                await self._journal.close(answered)

    def _note(self, output: Output, tickets: Sequence[Ticket]) -> None:
        assert output.finish is not None
        keyed = {secrets.token_hex(16): ticket for ticket in tickets}
        calls = [Made(x.server, x.call, x.only_looks, key) for key, x in keyed.items()]
        self._steps.append(Step(output.thought, output.text, calls, output.finish.usage))
        self._tickets |= keyed

    def _adopt(self, tickets: Sequence[Ticket], steps: Sequence[Step]) -> list[Ticket]:
        theirs = [made for step in steps for made in step.calls]
        for ticket in tickets:
            if same := next((made for made in theirs if _alike(made.call, ticket.call)), None):
                theirs.remove(same)
            if ticket.waiting and same:
                self.follow(ticket, same.outcome)
            elif ticket.waiting:
                why = "An earlier attempt at this request has made other calls, which are shown too"
                self._dispatcher.refuse(ticket, "superseded", why)
        return [self.replay(made) for made in theirs]

    def _give_up(self) -> None:
        self._journal = None
        self.warnings.append(_UNRECORDED)


def _alike(one: Call, other: Call) -> bool:
    def canonical(call: Call) -> tuple[str, bytes | str]:
        try:
            return call.name, msgspec.json.encode(
                msgspec.json.decode(call.arguments), order="sorted"
            )
        except (msgspec.DecodeError, RecursionError):
            return call.name, call.arguments

    return canonical(one) == canonical(other)
