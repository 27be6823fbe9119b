"""One timer for the deadlines of many, since setting and cancelling a timer each costs more."""

import asyncio
from contextvars import Context
from typing import Generic, Protocol, TypeVar


class Checked(Protocol):
    def check(self) -> None:
        """Act on any deadline that has passed."""


Member = TypeVar("Member", bound=Checked)


class Patrol(set[Member], Generic[Member]):
    """A set whose members are checked every `period` seconds. An empty one has no timer."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._due = False

    def add(self, member: Member) -> None:
        super().add(member)
        if not self._due:
            self._schedule()

    def _schedule(self) -> None:
        self._due = True
        # The timer outlives the request that set it, and must not keep that request's context.
        asyncio.get_running_loop().call_later(self._period, self._check, context=Context())

    def _check(self) -> None:
        self._due = False
        if self:
            self._schedule()
        for member in list(self):
            member.check()
