"""A gauge of whether something is up, for things that come and go.

During a reload two objects may stand for one worker or server. Its series is 1 if either is up, and
ends with the last of them.
"""

import warnings
from contextlib import suppress

from prometheus_client import Gauge

from proxy.telemetry.local import LocalGauge
from proxy.telemetry.metrics import GONE

_SERIES: dict[tuple[Gauge, tuple[str, ...]], dict["Presence", bool]] = {}


class Presence:
    def __init__(
        self, gauge: Gauge, *labels: str, beside: Gauge | LocalGauge | None = None
    ) -> None:
        """The series of `beside` that has the same labels ends with this one."""
        self._gauge, self._labels, self._beside = gauge, labels, beside
        self._all = _SERIES.setdefault((gauge, labels), {})
        self._all[self] = False
        self._show()

    def set(self, up: bool) -> None:
        if self in self._all:
            self._all[self] = up
            self._show()

    def close(self) -> None:
        if self._all.pop(self, None) is None:
            return
        self._show()
        if not self._all:
            del _SERIES[self._gauge, self._labels]
            for gauge in filter(None, (self._gauge, self._beside)):
                with suppress(KeyError), warnings.catch_warnings(action="ignore"):
                    gauge.remove(*self._labels)

    def _show(self) -> None:
        self._gauge.labels(*self._labels).set(max(self._all.values(), default=GONE))
