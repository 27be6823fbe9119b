"""How long a stream's tokens may gather before they are sent.

With `"auto"`, that is no time while the process has time to spare. Beyond that, the interval grows
until the process is back at its share of a core, or the interval is at its bound.
"""

from time import monotonic, process_time
from typing import Literal, TypeAlias

Pace: TypeAlias = float | Literal["auto"]

_LONGEST = 0.1
_SHARE = 0.3
_GAIN = 0.3
"""Seconds that the interval moves in a period, for each core that is used beside `_SHARE`."""
_PERIOD = 0.25


class _Load:
    def __init__(self) -> None:
        self._at, self._used = monotonic(), process_time()
        self._interval = 0.0

    def interval(self) -> float:
        if (passed := monotonic() - self._at) >= _PERIOD:
            used = process_time()
            excess = (used - self._used) / passed - _SHARE
            # After a quiet spell, what went before says nothing.
            moved = self._interval + _GAIN * excess if passed < 4 * _PERIOD else 0
            self._interval = round(min(max(moved, 0), _LONGEST), 2)
            self._at, self._used = self._at + passed, used
        return self._interval


_load = _Load()


def interval(pace: Pace) -> float:
    """Its seconds as of now. Ask once a stream and then now and again, not for each token."""
    return _load.interval() if isinstance(pace, str) else pace
