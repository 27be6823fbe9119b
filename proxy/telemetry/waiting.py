"""What a model's queue shows of itself. A round that need not wait pays for none of it."""

from collections.abc import Iterator
from contextlib import contextmanager

from proxy.telemetry import metrics, tracing
from proxy.telemetry.account import account


class Waiting:
    def __init__(self, model: str) -> None:
        self.count = 0
        self._gauge = metrics.QUEUED.labels(model)
        self._waits = metrics.QUEUE_WAIT.labels(model)

    @contextmanager
    def one(self) -> Iterator[None]:
        """Around a round's wait, however that ends."""
        self.count += 1
        self._gauge.inc()
        clock = account().queue
        began = clock.start()
        try:
            yield
        finally:
            self.count -= 1
            self._gauge.dec()
            self._waits.observe(seconds := clock.stop() - began)
            tracing.describe("proxy.queue", seconds)
