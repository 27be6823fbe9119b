"""A cache for what is derived from schemas, bounded by their size as well as their number."""

from collections import OrderedDict
from threading import Lock
from typing import Generic, TypeVar

from proxy.telemetry.metrics import CACHE_LOOKUPS

T = TypeVar("T")


class Cache(Generic[T]):
    """Keyed by the JSON that a value was made from, whose length stands for the value's size."""

    def __init__(self, name: str, entries: int = 512, size: int = 8 * 1024 * 1024) -> None:
        self._values: OrderedDict[bytes, T] = OrderedDict()
        self._entries = entries
        self._room = size
        self._lock = Lock()
        self._hits = CACHE_LOOKUPS.labels(name, "hit")
        self._misses = CACHE_LOOKUPS.labels(name, "miss")

    def get(self, key: bytes) -> T | None:
        with self._lock:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
        (self._misses if value is None else self._hits).inc()
        return value

    def put(self, key: bytes, value: T) -> T:
        with self._lock:
            if key not in self._values:
                self._room -= len(key)
            self._values[key] = value
            while self._room < 0 or len(self._values) > self._entries:
                self._room += len(self._values.popitem(last=False)[0])
        return value
