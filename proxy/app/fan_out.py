"""Several choices are independent runs, merged into one stream."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from proxy.core.events import Choice, Event, Finish
from proxy.core.request import Request
from proxy.core.stream import Next, Stream


async def fan_out(requests: Sequence[Request], call_next: Next) -> Stream:
    """Run each request `n` times. If there are several runs, each batch starts with a `Choice`."""
    if len(requests) == 1 and requests[0].n == 1:
        return await call_next(requests[0])
    runs = [_reseed(request, offset) for request in requests for offset in range(request.n)]
    queue: asyncio.Queue[list[Event] | Exception] = asyncio.Queue(len(runs))
    answered = asyncio.get_running_loop().create_future()

    async def pump(index: int, run: Request) -> None:
        try:
            async with await call_next(replace(run, id=f"{run.id}-{index}")) as stream:
                if not answered.done():
                    answered.set_result(stream.warnings)
                async for events in stream:
                    await queue.put([Choice(index), *events])
        except Exception as error:
            if not answered.done():
                answered.set_exception(error)
            await queue.put(error)

    async def merge() -> AsyncIterator[list[Event]]:
        running = len(runs)
        while running:
            events = await queue.get()
            if isinstance(events, Exception):
                raise events
            running -= isinstance(events[-1], Finish)
            yield events

    async def cancel() -> None:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    tasks = [asyncio.create_task(pump(index, run)) for index, run in enumerate(runs)]
    stream = Stream(merge()).on_close(cancel)
    try:
        # Only the first answer is awaited: the other runs may be queued behind it.
        stream.warnings += await answered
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
