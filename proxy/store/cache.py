"""Caches that are bounded in bytes and may be shared between threads."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from proxy.telemetry.metrics import CACHE_LOOKUPS

V = TypeVar("V")

_ENTRY_BYTES = 400
"""About what an entry costs beside its key and its value."""


class Cache(Generic[V]):
    """Forgets what was used longest ago."""

    def __init__(self, name: str, max_bytes: int = 16 << 20) -> None:
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()
        self._max_bytes = max_bytes
        self._bytes = 0
        self._hits = CACHE_LOOKUPS.labels(name, "hit")
        self._misses = CACHE_LOOKUPS.labels(name, "miss")

    def peek(self, key: Hashable) -> V | None:
        """As `get`, but it is not counted. A miss takes no lock."""
        if entry := self._entries.get(key):
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)
        return entry[0] if entry else None

    def get(self, key: Hashable) -> V | None:
        value = self.peek(key)
        (self._misses if value is None else self._hits).inc()
        return value

    def drop(self, key: Hashable) -> None:
        with self._lock:
            self._bytes -= self._entries.pop(key, (None, 0))[1]

    def put(self, key: Hashable, value: V, value_bytes: int) -> None:
        size = sys.getsizeof(key) + value_bytes + _ENTRY_BYTES
        with self._lock:
            if key in self._entries:
                self._bytes -= self._entries.pop(key)[1]
            if size > self._max_bytes:
                return
            self._entries[key] = (value, size)
            self._bytes += size
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1][1]
