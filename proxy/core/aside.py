"""Keeps the work on a request with very many JSON values from holding up the event loop.

Such work goes to one thread, so heavy requests wait only for each other. The loop gets the GIL back
between two steps of Python, but not within one call of a library, so no such call may be long.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar, TypeVarTuple

A = TypeVarTuple("A")
T = TypeVar("T")

HEAVY = ContextVar("heavy", default=False)
"""Set for the rest of a request, once its body, its stored history or its reply is found to be."""
_LANE = ThreadPoolExecutor(1, thread_name_prefix="heavy-request")


async def aside(work: Callable[[*A], T], *arguments: *A) -> T:
    """For any other request this is a plain call."""
    if not HEAVY.get():
        return work(*arguments)
    context = copy_context()
    return await asyncio.wrap_future(_LANE.submit(lambda: context.run(work, *arguments)))
