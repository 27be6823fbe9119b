"""Work that costs little more for many than for one, such as a write that must be synced.

Nothing waits for company. A batch is what came in one turn of the event loop, or while the batch
before it was under way.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


Waiting: TypeAlias = list[tuple[Job, asyncio.Future[Result]]]
"""Each job, with the future that is cancelled if it is given up."""


class Batches(Generic[Job, Result]):
    def __init__(
        self, run: Callable[[Waiting[Job, Result]], Awaitable[Sequence[Result | Exception]]]
    ) -> None:
        """`run` gives each job's result or error. If it raises, they all fail."""
        self._run = run
        self._waiting: dict[asyncio.Future[Result], Job] = {}
        self._runner: asyncio.Task[None] | None = None

    async def do(self, job: Job) -> Result:
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting[done] = job
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._work())
        try:
            return await done
        finally:
            # While a batch is stuck, the jobs that were given up must not pile up behind it.
            self._waiting.pop(done, None)

    async def idle(self) -> None:
        if self._runner and not self._runner.done():
            await asyncio.wait([self._runner])

    async def _work(self) -> None:
        while batch := [(job, done) for done, job in self._waiting.items()]:
            self._waiting = {}
            try:
                outcomes = await self._run(batch)
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)
