"""The two bounds on what a pool sends to its workers: rounds at once, and retries."""

import asyncio
from dataclasses import dataclass, field

from proxy.config.pool import PoolSettings
from proxy.core.errors import Overloaded
from proxy.core.request import Caller
from proxy.telemetry.waiting import Waiting


@dataclass(slots=True)
class _Lane:
    """One caller's waiting rounds. Those without a name share a lane."""

    step: float
    due: float
    """The lane with the least goes next, and then `step` is added."""
    waiting: dict[asyncio.Future[bool], bool] = field(default_factory=dict)
    """In order of arrival, each with whether it is resumed. The result tells if it has a place."""


class Admission:
    """Lets `max_active` rounds run, and `max_queued` more wait.

    Callers take turns, as often as their priorities say, so none waits behind another's burst.
    """

    def __init__(self, model: str, settings: PoolSettings) -> None:
        self._model = model
        self._settings = settings
        self._free = settings.max_active
        self._lanes: dict[str | None, _Lane] = {}
        self._now = 0.0
        self._queued = 0
        self.waiting = Waiting(model)

    async def enter(self, resumed: bool, caller: Caller | None = None) -> None:
        """Take a place. A resumed round may wait in a full queue, since its tools have run."""
        if self._free:
            self._free -= 1
            return
        name, step = (caller.name, 2.0**-caller.priority) if caller else (None, 1.0)
        if self._queued >= self._settings.max_queued and not (resumed or self._make_room(name)):
            raise self._full()
        turn = asyncio.get_running_loop().create_future()
        lane = self._lanes.setdefault(name, _Lane(step, self._now + step))
        lane.step, lane.waiting[turn] = step, resumed
        self._queued += 1
        try:
            with self.waiting.one():
                await asyncio.wait([turn], timeout=self._settings.queue_timeout)
        except BaseException:
            if turn.done() and turn.result():
                self.leave()
            raise
        finally:
            if not turn.done():
                self._remove(name, turn)
        if not turn.done():
            raise Overloaded(
                f"Model {self._model} stayed busy for {self._settings.queue_timeout:g} s "
                "(queue_timeout); try again soon."
            )
        if not turn.result():
            raise self._full()

    def leave(self) -> None:
        if not self._lanes:
            self._free += 1
            return
        name, lane = min(self._lanes.items(), key=lambda entry: entry[1].due)
        self._now, lane.due = lane.due, lane.due + lane.step
        self._remove(name, turn := next(iter(lane.waiting)))
        turn.set_result(True)

    def _make_room(self, newcomer: str | None) -> bool:
        """Turn away the latest round of the caller with the most, if that has over its share."""
        own = len(self._lanes[newcomer].waiting) if newcomer in self._lanes else 0
        for name, lane in sorted(self._lanes.items(), key=lambda entry: -len(entry[1].waiting)):
            if len(lane.waiting) <= own + 1:
                break
            for turn, resumed in reversed(lane.waiting.items()):
                if not resumed:
                    self._remove(name, turn)
                    turn.set_result(False)
                    return True
        return False

    def _remove(self, name: str | None, turn: asyncio.Future[bool]) -> None:
        waiting = self._lanes[name].waiting
        del waiting[turn]
        if not waiting:
            del self._lanes[name]
        self._queued -= 1

    def _full(self) -> Overloaded:
        return Overloaded(f"Model {self._model} is busy and its queue is full; try again soon.")


class Place:
    """One round's place. The round keeps it from lease to lease, or it would queue again in the
    middle of its reply. Taking it twice, or leaving it twice, does nothing more."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._taken = False

    async def take(self, resumed: bool, caller: Caller | None = None) -> None:
        if not self._taken:
            await self._admission.enter(resumed, caller)
            self._taken = True

    def leave(self) -> None:
        if self._taken:
            self._taken = False
            self._admission.leave()


class RetryBudget:
    """Allows a burst of retries, then one for every five rounds, so they cannot multiply load."""

    _COST = 5
    _FULL = 20 * _COST

    def __init__(self) -> None:
        self._balance = self._FULL

    def earn(self) -> None:
        if self._balance < self._FULL:
            self._balance += 1

    def spend(self) -> bool:
        if self._balance < self._COST:
            return False
        self._balance -= self._COST
        return True
