"""The middleware contract: a request goes down, and a stream of events comes up.

`await call_next(request)` returns once the worker has first answered, or raises a `ProxyError`.
Whoever holds a stream either hands it on or closes it.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Protocol, Self, TypeAlias, cast

from proxy.core.events import Event, Finish, Usage
from proxy.core.request import Caller, Json, Request
from proxy.core.steering import Steering


class Transform(Protocol):
    """Edits the events of one stream. It is synchronous and does no I/O."""

    def feed(self, events: list[Event]) -> list[Event]:
        """Return what to pass on. A `Finish` must be passed on, and stay last."""

    def finish(self) -> list[Event]:
        """Return what is still held, after the last `feed`. It goes before the `Finish`."""
        return []


class Stream:
    """Batches of events, in order. A batch is never empty, and `Finish` ends its batch."""

    __slots__ = (
        "_cleanup",
        "_observers",
        "_source",
        "_transforms",
        "caught_up",
        "steering",
        "warnings",
    )

    def __init__(self, source: AsyncIterator[list[Event]]) -> None:
        self._source = source
        self._transforms: list[Transform] = []
        self._observers: list[Callable[[Finish], object]] = []
        self._cleanup: list[Callable[[], Awaitable[object]]] = []
        self.warnings: list[str] = []
        """What the request asked for and does not get. Sent as `x-proxy-warning` headers."""
        self.caught_up: Callable[[], bool] = lambda: False
        """True only if it is known that no output waits, so that what has come may be sent."""
        self.steering: Steering | None = None
        """Set on the stream of one round, if its workers take token ids."""

    def pipe(self, transform: Transform) -> Self:
        """Pass every batch through `transform`, after those added earlier."""
        self._transforms.append(transform)
        return self

    def wrap(self, batches: AsyncIterator[list[Event]]) -> Stream:
        """A stream of `batches`, for middleware that must await between events. It shares this
        one's warnings, and closing it closes this one."""
        stream = Stream(batches).on_close(self.aclose)
        stream.warnings, stream.caught_up = self.warnings, self.caught_up
        stream.steering = self.steering
        return stream

    def on_finish(self, observer: Callable[[Finish], object]) -> Self:
        """Show `observer` the `Finish`. Unlike a transform, it costs nothing for each token."""
        self._observers.append(observer)
        return self

    def on_close(self, cleanup: Callable[[], Awaitable[object]]) -> Self:
        """Await `cleanup` on closing. Unlike a generator's `finally`, it runs even if unread."""
        self._cleanup.append(cleanup)
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        while True:
            events = await self._source.__anext__()
            if events and type(events[-1]) is Finish:
                return self._finish(events)
            for transform in self._transforms:
                if not events:
                    break
                events = transform.feed(events)
            if events:
                return events

    def _finish(self, events: list[Event]) -> list[Event]:
        for transform in self._transforms:
            events = transform.feed(events)
            if held := transform.finish():
                events = [*events[:-1], *held, events[-1]]
        for observer in self._observers:
            observer(cast(Finish, events[-1]))
        return events

    async def aclose(self) -> None:
        """Free the worker and all else behind this stream. Closing twice does nothing more."""
        cleanups, self._cleanup = self._cleanup, []
        try:
            if close := getattr(self._source, "aclose", None):
                await close()
        finally:
            if cleanups:
                async with AsyncExitStack() as stack:
                    for cleanup in reversed(cleanups):
                        stack.push_async_callback(cleanup)

    async def __aenter__(self) -> Self:
        return self

    def __aexit__(self, *_: object) -> Awaitable[None]:
        return self.aclose()


def replay(*batches: list[Event]) -> Stream:
    """A stream of events that are known already."""

    async def source() -> AsyncIterator[list[Event]]:
        for events in batches:
            yield events

    return Stream(source())


async def usage_of(stream: Stream) -> Usage:
    """Read one run to its end, and close it."""
    async with stream:
        lasts = [events[-1] async for events in stream]
    return cast(Finish, lasts[-1]).usage


Next: TypeAlias = Callable[[Request], Awaitable[Stream]]


class Middleware(Protocol):
    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]: ...


@dataclass(frozen=True, slots=True)
class ToolRun:
    """An MCP call that has passed the policy and its schema. Only `arguments` may change."""

    server: str
    name: str
    """The server's own name for the tool, whatever the model was shown."""
    arguments: Json
    caller: Caller


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    is_error: bool = False


NextTool: TypeAlias = Callable[[ToolRun], Awaitable[ToolResult]]
"""For a `before = "tool"` plugin: a call goes down, and its result comes up."""
