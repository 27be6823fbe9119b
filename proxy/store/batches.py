"""Work that costs little more for many than for one, such as a write that must be synced.

Nothing waits for company. A batch is what came in one turn of the event loop, or while the batch
before it was under way.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Batches(Generic[Job, Result]):
    def __init__(self, run: Callable[[list[Job]], Awaitable[Sequence[Result | Exception]]]) -> None:
        """`run` gives each job's result or error. If it raises, they all fail."""
        self._run = run
        self._waiting: list[tuple[Job, asyncio.Future[Result]]] = []
        self._runner: asyncio.Task[None] | None = None

    async def do(self, job: Job) -> Result:
        """A job that is cancelled before its batch begins is left out of it."""
        done: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, done))
        if self._runner is None or self._runner.done():
            self._runner = asyncio.create_task(self._work())
        return await done

    async def idle(self) -> None:
        if self._runner and not self._runner.done():
            await asyncio.wait([self._runner])

    async def _work(self) -> None:
        while batch := [each for each in self._waiting if not each[1].done()]:
            self._waiting = []
            try:
                outcomes = await self._run([job for job, _ in batch])
            except Exception as error:
                outcomes = [error] * len(batch)
            for (_, done), outcome in zip(batch, outcomes, strict=True):
                if done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    done.set_exception(outcome)
                else:
                    done.set_result(outcome)
        self._waiting = []
