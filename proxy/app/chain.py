"""Joins middleware into one call, timing each stage."""

from collections.abc import Sequence

from proxy.core.stream import Middleware, Next
from proxy.telemetry.stages import timed

Link = tuple[str | None, Middleware]
"""A stage's name and the stage. Plumbing has no name, and is not timed."""


def chain(links: Sequence[Link], bottom: Next) -> Next:
    # The last stage never passes the request on, so its time lasts until the first answer.
    call = timed("workers", lambda request, _: bottom(request), bottom)
    for name, middleware in reversed(links):
        call = timed(name, middleware, call) if name else _untimed(middleware, call)
    return call


def _untimed(middleware: Middleware, call_next: Next) -> Next:
    return lambda request: middleware(request, call_next)
