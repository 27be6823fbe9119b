"""In a burst, requests go through the code together, a stretch at a time.

One request runs more code than a processor's nearest caches hold. Between two stretches it lets the
others catch up, so that all but the first find the next stretch cached. A request that comes alone
would only lose time by that, and does not pause.
"""

from collections.abc import Generator
from time import monotonic
from types import coroutine

_NEAR = 0.001
"""Seconds between two requests."""


class _Burst:
    def __init__(self) -> None:
        self._on = False
        self._last = 0.0

    def note_request(self) -> None:
        now = monotonic()
        self._on, self._last = now - self._last < _NEAR, now

    @coroutine
    def pause(self) -> Generator[None, None, None]:
        """Await it between two stretches."""
        if self._on:
            yield  # As `asyncio.sleep(0)` does.


BURST = _Burst()
