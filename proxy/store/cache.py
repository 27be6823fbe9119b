"""Caches that are bounded in bytes and may be shared between threads."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from proxy.telemetry.metrics import CACHE_LOOKUPS

V = TypeVar("V")

_ENTRY_BYTES = 400
"""About what an entry costs beside its key and its value."""
_TRIAL_BYTES = 2048
"""What is allowed for an entry on trial, on average."""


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


class TrialCache(Cache[V]):
    """It also takes small entries on trial. One that is asked for stays like any other. The rest
    share an eighth of the room, so they are soon forgotten, and push nothing else out."""

    def __init__(self, name: str, max_bytes: int) -> None:
        super().__init__(name, max_bytes - max_bytes // 8)
        self._newer: dict[Hashable, tuple[V, int]] = {}
        self._older: dict[Hashable, tuple[V, int]] = {}
        self._most = max_bytes // 16 // _TRIAL_BYTES

    def offer(self, entries: Mapping[Hashable, tuple[V, int]]) -> None:
        """By key, a value and its bytes."""
        if self._most:
            self._newer.update(entries)
            if len(self._newer) >= self._most:
                self._older, self._newer = self._newer, {}

    def peek(self, key: Hashable) -> V | None:
        if entry := self._newer.get(key) or self._older.get(key):
            self.put(key, *entry)
        return super().peek(key)

    def put(self, key: Hashable, value: V, value_bytes: int) -> None:
        super().put(key, value, value_bytes)
        self._newer.pop(key, None)
        self._older.pop(key, None)
