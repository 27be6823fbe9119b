"""The messages of one gRPC stream, between their arrival and their reading. Both readers fill one.

It holds `WINDOW` bytes, so a slow client holds its worker back.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TypeAlias

from proxy.core.errors import ProxyError

Verdict: TypeAlias = Callable[[Mapping[str, str]], ProxyError | None]
"""Reads a call's headers and trailers, and gives its error if it has one."""

WINDOW = 65_535
NEARLY_FULL = 56_000
"""A resting reader is woken here, so that it never holds the worker back."""
PAUSES = (0, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.5)
"""Before each resend. gRPC servers refuse streams within their limit while they clear old ones."""
TURNED_AWAY = "The worker turned the call away."
_MAX_JOINED = 64


class Inbox(ABC):
    def __init__(self, joinable: bytes) -> None:
        """Waiting messages that start with `joinable` are read as one, which protobuf merges."""
        self.waiting: list[bytes] = []
        self._joinable = joinable
        self._owed = 0
        """The bytes that have arrived since the window was last reopened."""
        self._reader: asyncio.Future[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._ended = self._resting = False
        self._error: ProxyError | None = None

    async def read(self) -> bytes | None:
        while not self.waiting:
            if self._error:
                raise self._error
            if self._ended:
                return None
            self._reopen()
            self._reader = self._loop.create_future()
            await self._reader
        waiting, head = self.waiting, self._joinable
        if len(waiting) == 1 or not (head and waiting[0].startswith(head)):
            return waiting.pop(0)
        run = []
        for message in waiting[:_MAX_JOINED]:
            if not message.startswith(head):
                break
            run.append(message)
        del waiting[: len(run)]
        return b"".join(run)

    async def rest(self, seconds: float) -> None:
        if self._ended:
            return
        self._resting = True
        self._reopen()
        self._reader = self._loop.create_future()
        # Streams that wake together find the processor's caches warm.
        timer = self._loop.call_later(seconds - self._loop.time() % (seconds / 4), self._wake)
        try:
            await self._reader
        finally:
            timer.cancel()
            self._resting = False

    async def drain(self) -> None:  # noqa: B027
        """A stream is reset at no cost to its connection, so `cancel` is enough."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def _reopen(self) -> None:
        """All has been read, and the reader is about to wait or to rest."""

    def end(self, error: ProxyError | None) -> None:
        self._ended, self._error = True, error
        self._wake()

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
        self._reader = None
