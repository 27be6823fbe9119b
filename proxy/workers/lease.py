"""One round on one worker, from sending it until the worker is free again.

The worker is freed as soon as the round finishes, fails or is closed. Silence is timed only while
a read is waiting, so a slow client is never the worker's fault.

With a flush interval, a lease that has caught up with its worker rests before it reads again.
Tokens cost far less in batches than one by one. The first text or thought never waits. A call
may, since it is of no use until it is whole, and the round's end cuts a rest short.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any, Generic, Protocol, Self, TypeAlias, TypeVar

from msgspec import Struct

from proxy.config.pool import PoolSettings
from proxy.core.errors import ProxyError, Unavailable, WorkerTimeout
from proxy.core.events import Event, Finish, Span, TextDelta
from proxy.core.pace import Pace, interval
from proxy.workers.adapter import Backlog
from proxy.workers.worker import Worker

_ACKNOWLEDGEMENTS = 8

Piece = TypeVar("Piece")
Piece_co = TypeVar("Piece_co", covariant=True)


class Source(Protocol[Piece_co]):
    async def read(self) -> Piece_co: ...

    def cancel(self) -> None: ...


class Attempt(Struct, Generic[Piece]):
    """A round that a stage has sent, and how to read it."""

    source: Source[Piece]
    decode: Callable[[Piece], list[Event]]
    """The round ends with the first batch that ends in `Finish`."""
    has_output: Callable[[Piece], bool]
    """False for a mere acknowledgement, after which another worker may still be tried."""
    backlog: Backlog | None = None
    movable: bool = False
    """It can go on at another worker even after its first output."""
    in_call: Callable[[], bool] = lambda: False
    """What has been decoded ends in the start of a call."""
    outlive: Callable[[ProxyError], Awaitable[list[Event]]] | None = None
    """If the lease breaks after it has begun, this gives the next events in its place."""


Send: TypeAlias = Callable[[Worker], Awaitable[Attempt[Piece]]]


class Lease(Generic[Piece]):
    """The source of a `Stream`."""

    def __init__(self, worker: Worker, settings: PoolSettings, pace: Pace) -> None:
        self.worker = worker
        self._pace, self._interval = pace, interval(pace)
        self._shown = False
        self.on_end: Callable[[ProxyError | None], None] | None = None
        """Told once that the round is over, and of the error if it broke."""
        self._settings = settings
        self._loop = asyncio.get_running_loop()
        self._attempt: Attempt[Piece] | None = None
        self._first: list[Piece] = []
        """Decoded only when they are read, by which time every middleware has had its say."""
        self._reader: asyncio.Task[Any] | None = None
        """The task that is waiting for the worker."""
        self._waited_from = 0.0
        """When a check first found it waiting. A clock for each token would cost more."""
        self._answered = False
        self._interruption: ProxyError | None = None
        self._ended = False

    async def begin(self, send: Send[Piece]) -> None:
        """Send the round and wait for its first output. If this raises, the worker is free."""
        self.worker.take(self)
        self._reader = asyncio.current_task(self._loop)
        try:
            if self.worker.doubtful:
                await self.worker.confirm()
            self._attempt = attempt = await send(self.worker)
            while not self._answered:
                self._first.append(piece := await attempt.source.read())
                del self._first[:-_ACKNOWLEDGEMENTS]
                if attempt.has_output(piece):
                    self._reader = None
                    self._answered = self.worker.heard = True
        except BaseException as error:
            if failure := self._break(error):
                raise failure from None
            raise

    def check(self) -> None:
        self._interval = interval(self._pace)
        if self._reader is None:
            return
        self._waited_from = self._waited_from or monotonic()
        key = "silence_timeout" if self._answered else "first_token_timeout"
        if monotonic() - self._waited_from >= (limit := getattr(self._settings, key)):
            fault = "was silent for" if self._answered else "gave no output in"
            self._interrupt(WorkerTimeout(f"The worker {fault} {limit:g} s ({key})."))

    def abandon(self) -> None:
        silence = monotonic() - self._waited_from if self._waited_from else 0
        if not self._answered:
            self._interrupt(Unavailable("The worker went down before it answered."))
        elif self._attempt and self._attempt.movable and silence >= self._settings.health_timeout:
            # One that drains fails its checks too, but keeps its rounds while it goes on writing.
            self._interrupt(Unavailable("The worker went down and fell silent."))

    def caught_up(self) -> bool:
        backlog = self._attempt.backlog if self._attempt else None
        return not self._first and backlog is not None and backlog.caught_up()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Event]:
        attempt = self._attempt
        if attempt is None:
            raise StopAsyncIteration
        try:
            if self._first:
                events = []
                while self._first:
                    events += attempt.decode(self._first.pop(0))
            else:
                backlog = attempt.backlog
                if self._interval and self._shown and backlog and backlog.caught_up():
                    await backlog.rest(self._interval)
                self._reader = asyncio.current_task(self._loop)
                self._waited_from = 0.0
                piece = await attempt.source.read()
                self._reader = None
                self.worker.heard = True
                events = attempt.decode(piece)
        except BaseException as error:
            failure = self._break(error)
            if failure and attempt.outlive:
                return await attempt.outlive(failure)
            if failure:
                raise failure from None
            raise
        if events and type(events[-1]) is Finish:
            self.worker.failures = 0
            self.end()
        elif self._interval and not self._shown:
            self._shown = attempt.in_call() or any(
                type(e) is TextDelta or (type(e) is Span and e.events) for e in events
            )
        return events

    async def aclose(self) -> None:
        self.end()

    def _interrupt(self, error: ProxyError) -> None:
        if self._reader is not None and self._interruption is None:
            self._interruption = error
            self._reader.cancel()

    def _break(self, error: BaseException) -> ProxyError | None:
        """End the round, and give its failure. `error` may only carry an interruption."""
        failure = error if isinstance(error, ProxyError) else None
        if self._interruption and self._reader is not None and self._reader.uncancel() == 0:
            failure = self._interruption
        self.end(failure)
        return failure

    def end(self, error: ProxyError | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        attempt, on_end = self._attempt, self.on_end
        self._attempt = self._reader = self.on_end = None
        self.worker.release(self)
        if on_end is not None:
            on_end(error)
        if attempt is not None:
            attempt.source.cancel()
