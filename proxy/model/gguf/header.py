"""The keys and values that a GGUF file starts with. Its tensors are never read.

The `gguf` package needs numpy, and makes two arrays of it for each token and merge. That takes many
times the time and memory of all the rest of the proxy's start.
"""

import struct
from pathlib import Path
from typing import Any, BinaryIO

from proxy.core.errors import ConfigError
from proxy.core.request import Json

_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_BYTES = 256 << 20


def read_header(path: Path) -> Json:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ConfigError(f"{path} is not a GGUF file")
            reader = _Reader(file)
            version, _, count = reader.numbers("IQQ")
            if version not in (2, 3):
                raise ConfigError(f"{path} is not of GGUF version 2 or 3, in little-endian order")
            return {reader.string(): reader.value(*reader.numbers("I")) for _ in range(count)}
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (EOFError, KeyError, RecursionError):
        raise ConfigError(f"{path} is cut short or damaged") from None


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._left = _MAX_BYTES

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.numbers(_NUMBERS[kind])[0]
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], count)
        return [self.value(kind) for _ in range(count)]

    def string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def numbers(self, codes: str, count: int = 1) -> tuple[Any, ...]:
        data = self._take(struct.calcsize(f"<{codes}") * count)
        return struct.unpack(f"<{count}{codes}", data)

    def _take(self, size: int) -> bytes:
        self._left -= size
        if self._left < 0 or len(data := self._file.read(size)) < size:
            raise EOFError
        return data
