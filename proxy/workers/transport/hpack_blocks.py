"""HTTP/2 header blocks (RFC 7541), for the lean reader."""

from collections.abc import Mapping
from typing import cast

import hpack

MAX_BLOCK = 1 << 20
NO_TABLE = b"\x20"
"""Sets the table's size to 0. A server that lowers its limit demands this (RFC 7541, 4.2)."""
_KNOWN_BLOCKS = 16
_KNOWN_SIZE = 256
_encoder = hpack.Encoder()


def literals(headers: Mapping[str, str]) -> bytes:
    """Encode without the table, which leaves a block valid on any connection."""
    return _encoder.encode([(*pair, True) for pair in headers.items()], huffman=False)


class BlockDecoder:
    """Reads one connection's blocks. A server sends the same few for every call, and they mean the
    same until its table changes."""

    def __init__(self) -> None:
        self._decoder = hpack.Decoder(MAX_BLOCK)
        self._known: dict[bytes, Mapping[str, str]] = {}

    def decode(self, block: bytes) -> Mapping[str, str]:
        """Raises `hpack.HPACKError`."""
        if (headers := self._known.get(block)) is not None:
            return headers
        before = self._table()
        pairs = cast(list[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in pairs}
        if self._table() != before or len(self._known) == _KNOWN_BLOCKS:
            self._known.clear()
        elif len(block) <= _KNOWN_SIZE:
            self._known[block] = headers
        return headers

    def _table(self) -> object:
        return self._decoder.header_table_size, *self._decoder.header_table.dynamic_entries
