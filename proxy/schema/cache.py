"""A cache for what is derived from schemas, bounded by their size as well as their number."""

from collections import OrderedDict
from threading import Lock
from typing import Generic, TypeVar

from proxy.telemetry.metrics import CACHE_LOOKUPS

T = TypeVar("T")


class Cache(Generic[T]):
    """Keyed by the JSON that a value was made from, whose length counts as the value's size."""

    def __init__(self, name: str, entries: int = 512, size: int = 16 * 1024 * 1024) -> None:
        self._values: OrderedDict[bytes, tuple[T, int]] = OrderedDict()
        self._entries = entries
        self._room = size
        self._lock = Lock()
        self._hits = CACHE_LOOKUPS.labels(name, "hit")
        self._misses = CACHE_LOOKUPS.labels(name, "miss")

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if found := self._values.get(key):
                self._values.move_to_end(key)
        (self._hits if found else self._misses).inc()
        return found[0] if found else None

    def put(self, key: bytes, value: T, extra_size: int = 0) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = value, len(key) + extra_size
                self._room -= len(key) + extra_size
            while self._room < 0 or len(self._values) > self._entries:
                _, (_, size) = self._values.popitem(last=False)
                self._room += size
        return value
