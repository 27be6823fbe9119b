"""The two bounds on what a pool sends to its workers: rounds at once, and retries."""

import asyncio

from proxy.config.pool import PoolSettings
from proxy.core.errors import Overloaded
from proxy.telemetry.waiting import Waiting


class Admission:
    """Lets `max_active` rounds run, and `max_queued` more wait in order of arrival."""

    def __init__(self, model: str, settings: PoolSettings) -> None:
        self._model = model
        self._settings = settings
        self._places = asyncio.Semaphore(settings.max_active)
        self.waiting = Waiting(model)

    async def enter(self, resumed: bool) -> None:
        """Take a place. A resumed round may wait in a full queue, since its tools have run."""
        if not self._places.locked():
            await self._places.acquire()
            return
        if self.waiting.count >= self._settings.max_queued and not resumed:
            raise Overloaded(f"Model {self._model} is busy and its queue is full; try again soon.")
        try:
            with self.waiting.one():
                async with asyncio.timeout(self._settings.queue_timeout):
                    await self._places.acquire()
        except TimeoutError:
            raise Overloaded(
                f"Model {self._model} stayed busy for {self._settings.queue_timeout:g} s "
                "(queue_timeout); try again soon."
            ) from None

    def leave(self) -> None:
        self._places.release()


class Place:
    """One round's place. The round keeps it from lease to lease, or it would queue again in the
    middle of its reply. Taking it twice, or leaving it twice, does nothing more."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._taken = False

    async def take(self, resumed: bool) -> None:
        if not self._taken:
            await self._admission.enter(resumed)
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
        self._balance = min(self._balance + 1, self._FULL)

    def spend(self) -> bool:
        if self._balance < self._COST:
            return False
        self._balance -= self._COST
        return True
