"""One round on one worker, from sending it until the worker is free again.

The worker is freed as soon as the round finishes, fails or is closed. Silence is timed only while
a read is waiting, so a slow client is never the worker's fault, and by one timer that is re-armed
when it fires, so a token costs no timer.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from proxy.config.pool import PoolSettings
from proxy.core.errors import ProxyError, Unavailable, WorkerTimeout
from proxy.core.events import Event, Finish
from proxy.workers.worker import Worker

Piece = TypeVar("Piece")
Piece_co = TypeVar("Piece_co", covariant=True)


class Source(Protocol[Piece_co]):
    async def read(self) -> Piece_co: ...

    def cancel(self) -> None: ...


@dataclass(slots=True)
class Attempt(Generic[Piece]):
    """A round that a stage has sent, and how to read it."""

    source: Source[Piece]
    decode: Callable[[Piece], list[Event]]
    """The round ends with the first batch that ends in `Finish`."""
    has_output: Callable[[Piece], bool]
    """False for a mere acknowledgement, after which another worker may still be tried."""
    caught_up: Callable[[], bool] = lambda: False


Send: TypeAlias = Callable[[Worker], Awaitable[Attempt[Piece]]]


class Lease(Generic[Piece]):
    """The source of a `Stream`."""

    def __init__(self, worker: Worker, settings: PoolSettings) -> None:
        self.worker = worker
        self.heard = 0.0
        self.on_end: Callable[[ProxyError | None], None] | None = None
        """Told once that the round is over, and of the error if it broke."""
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._attempt: Attempt[Piece] | None = None
        self._first: list[Event] | None = None
        self._deadline: asyncio.Timeout | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._reader: asyncio.Task[Any] | None = None
        self._asked = 0.0
        self._abandoned = self._silent = self._ended = False

    async def begin(self, send: Send[Piece]) -> None:
        """Send the round and wait for its first output. If this raises, the worker is free."""
        self.worker.take(self)
        try:
            self._first = await self._in_time(self._first_output(send))
        except BaseException:
            self._end()
            raise
        self.heard = monotonic()
        self._watch()

    def abandon(self) -> None:
        if self._deadline is not None and not self._deadline.expired():
            self._abandoned = True
            self._deadline.reschedule(0)

    def caught_up(self) -> bool:
        return self._attempt is not None and self._attempt.caught_up()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        attempt = self._attempt
        if attempt is None:
            raise StopAsyncIteration
        try:
            if (events := self._first) is not None:
                self._first = None
            else:
                self._reader = asyncio.current_task(self._loop)
                self._asked = monotonic()
                piece = await attempt.source.read()
                self._reader = None
                self.heard = monotonic()
                events = attempt.decode(piece)
        except BaseException as error:
            if self._silent and self._reader is not None and self._reader.uncancel() == 0:
                limit = self._settings.silence_timeout
                timeout = WorkerTimeout(f"The worker was silent for {limit:g} s (silence_timeout).")
                self._end(timeout)
                raise timeout from None
            self._end(error if isinstance(error, ProxyError) else None)
            raise
        if events and type(events[-1]) is Finish:
            self.worker.failures = 0
            self._end()
        return events

    async def aclose(self) -> None:
        self._end()

    async def _first_output(self, send: Send[Piece]) -> list[Event]:
        self._attempt = attempt = await send(self.worker)
        events: list[Event] = []
        while True:
            piece = await attempt.source.read()
            events += attempt.decode(piece)
            if attempt.has_output(piece):
                return events

    async def _in_time(self, first: Awaitable[list[Event]]) -> list[Event]:
        limit = self._settings.first_token_timeout
        try:
            async with asyncio.timeout(limit) as self._deadline:
                return await first
        except TimeoutError:
            if self._abandoned:
                raise Unavailable("The worker went down before it answered.") from None
            raise WorkerTimeout(
                f"The worker gave no output in {limit:g} s (first_token_timeout)."
            ) from None
        finally:
            self._deadline = None

    def _watch(self) -> None:
        left = self._settings.silence_timeout
        if self._reader is not None:
            left -= monotonic() - self._asked
            if left <= 0:
                self._silent = True
                self._reader.cancel()
                return
        self._watchdog = self._loop.call_later(left, self._watch)

    def _end(self, error: ProxyError | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        attempt, on_end = self._attempt, self.on_end
        self._attempt = self._reader = self.on_end = None
        if self._watchdog is not None:
            self._watchdog.cancel()
        self.worker.release(self)
        if on_end is not None:
            on_end(error)
        if attempt is not None:
            attempt.source.cancel()
