"""Joins middleware into one call, timing each stage."""

from collections.abc import Sequence

from proxy.core.request import Request
from proxy.core.stream import Middleware, Next, Stream
from proxy.telemetry.stages import Stage

Link = tuple[str | None, Middleware]
"""A stage's name and the stage. Plumbing has no name, and is not timed."""


def chain(links: Sequence[Link], bottom: Next) -> Next:
    async def workers(request: Request) -> Stream:
        with Stage("workers"):
            return await bottom(request)

    call: Next = workers
    for name, middleware in reversed(links):
        call = _link(name, middleware, call)
    return call


def _link(name: str | None, middleware: Middleware, call_next: Next) -> Next:
    if name is None:
        return lambda request: middleware(request, call_next)

    async def timed(request: Request) -> Stream:
        with Stage(name) as stage:

            async def onward(request: Request) -> Stream:
                stage.end()
                return await call_next(request)

            return await middleware(request, onward)

    return timed
