"""Decodes JSON of very many values in short steps, so that a thread can do it beside the loop."""

from abc import ABC
from typing import Any

import msgspec
from msgspec import Raw

PIECE = 2**18
"""Bytes. Whatever they hold is decoded in some ten milliseconds."""


class _Key(ABC):  # noqa: B024
    """A string. msgspec calls back for each, which lets another thread have the GIL."""


_Key.register(str)
_members = msgspec.json.Decoder(list[Raw] | dict[_Key, Raw], dec_hook=lambda _, key: key).decode
_whole = msgspec.json.Decoder().decode


class Piecewise:
    def __init__(self, unread: str | None = None) -> None:
        """A long value under the key `unread` stays a `Raw`."""
        self._unread = unread
        self.wide = 0
        """The members of the objects that were longer than a piece."""

    def decode(self, data: bytes, levels: int = 300) -> Any:
        """Each level of a long value reads it again, so `RecursionError` comes after `levels`."""
        if len(data) <= PIECE:
            return _whole(data)
        return self._value(msgspec.json.decode(data, type=Raw), levels)

    def _value(self, data: Raw, levels: int) -> Any:
        if len(data) <= PIECE or memoryview(data)[0] not in b"[{":
            return _whole(data)
        if not levels:
            raise RecursionError
        if isinstance(members := _members(data), list):
            return [self._value(member, levels - 1) for member in members]
        self.wide += len(members)
        for key, member in members.items():
            if str(key) != self._unread or len(member) <= PIECE:
                members[key] = self._value(member, levels - 1)
        return members
