"""Several choices are independent runs, merged into one stream. So are a batch's prompts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Sequence
from dataclasses import replace

from proxy.core.events import Choice, Event
from proxy.core.request import Request
from proxy.core.stream import Next, Stream

_AHEAD = 2
"""Batches. With one for each run, many runs would together hold up other requests."""


def fan_out(request: Request, call_next: Next) -> Awaitable[Stream]:
    if request.n == 1:
        return call_next(request)
    return merge([_reseed(request, offset) for offset in range(request.n)], call_next)


async def merge(requests: Sequence[Request], call_next: Next, each: int = 1) -> Stream:
    """Run the requests at once. Each gives `each` choices, and a batch starts with its `Choice`."""
    queue: asyncio.Queue[list[Event] | Exception | None] = asyncio.Queue(_AHEAD)
    answered = asyncio.get_running_loop().create_future()

    async def pump(index: int, run: Request) -> None:
        try:
            async with await call_next(replace(run, id=f"{run.id}-{index}")) as stream:
                if not answered.done():
                    answered.set_result(stream.warnings)
                async for events in stream:
                    choice = index * each
                    if isinstance(first := events[0], Choice):
                        choice, events = choice + first.index, events[1:]
                    await queue.put([Choice(choice), *events])
            await queue.put(None)
        except Exception as error:
            if not answered.done():
                answered.set_exception(error)
            await queue.put(error)

    async def batches() -> AsyncIterator[list[Event]]:
        for _ in requests:
            while (events := await queue.get()) is not None:
                if isinstance(events, Exception):
                    raise events
                yield events

    async def cancel() -> None:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    tasks = [asyncio.create_task(pump(index, run)) for index, run in enumerate(requests)]
    stream = Stream(batches()).on_close(cancel)
    try:
        # Only the first answer is awaited: the other runs may be queued behind it.
        stream.warnings = await answered
    except BaseException:
        await stream.aclose()
        raise
    return stream


def _reseed(request: Request, offset: int) -> Request:
    """One seed for all runs would make them the same."""
    seed = request.sampling.seed
    if seed is None:
        return request
    seed += offset if seed < 2**62 else -offset
    return replace(request, sampling=replace(request.sampling, seed=seed))
