"""A time limit that costs nothing when there is no waiting, as with most reads and writes."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from typing import Any, TypeVar

T = TypeVar("T")


async def within(seconds: float, work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.timeout` around `await work`, but the timer is set only once `work` waits."""
    try:
        awaited = work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    async with asyncio.timeout(seconds):
        return await _carry_on(work, awaited)


@types.coroutine
def _carry_on(work: Coroutine[Any, Any, T], awaited: object) -> Generator[Any, Any, T]:
    """Await a coroutine that has already been started, and is waiting for `awaited`."""
    try:
        while True:
            try:
                yield awaited
            except BaseException as error:
                awaited = work.throw(error)
            else:
                awaited = work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
