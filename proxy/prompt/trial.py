"""Small records that are soon forgotten, and so push nothing else out."""

from collections.abc import Hashable, Iterable

_RECORD_BYTES = 400
"""About what a record's keys cost."""


class Trial:
    """Only a key's hash is kept, so a record must itself say whose it is. Each step here is one for
    the GIL, so threads may share this."""

    def __init__(self, max_bytes: int) -> None:
        self._newer: dict[int, bytes] = {}
        self._older: dict[int, bytes] = {}
        self._room = self._half = max_bytes // 2

    def add(self, keys: Iterable[Hashable], record: bytes) -> None:
        if (size := len(record) + _RECORD_BYTES) > self._half:
            return
        if size > self._room:
            self._older, self._newer, self._room = self._newer, {}, self._half
        self._room -= size
        self._newer.update(dict.fromkeys(map(hash, keys), record))

    def get(self, key: Hashable) -> bytes | None:
        return self._newer.get(hashed := hash(key)) or self._older.get(hashed)

    def drop(self, key: Hashable) -> None:
        self._newer.pop(hash(key), None)
        self._older.pop(hash(key), None)
