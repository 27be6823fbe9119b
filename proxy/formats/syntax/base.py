"""What an argument syntax is.

Reading is append-only, and never closes what the model left open: arguments that were cut off or
broken come out as JSON that is unfinished or invalid, which is how the caller knows.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any, NoReturn, Protocol

from proxy.core.request import Json
from proxy.formats.reader import Reader, Sink, Step
from proxy.formats.shape import Shape


@dataclass(frozen=True, slots=True)
class Bounds:
    """The markup around the arguments, as templates."""

    closers: tuple[str, ...]
    """What may come right after them."""
    again: str
    """The start of another call."""
    endings: tuple[str, ...]
    """Closers, and then the end of the output or the next call."""
    markers: tuple[str, ...]
    """What cannot be part of them, outside a string."""


class Syntax(Protocol):
    @property
    def starts(self) -> tuple[str, ...]:
        """Templates of how the arguments can begin."""

    @property
    def templates(self) -> tuple[str, ...]:
        """The syntax's own markup, as the model writes it."""

    def read(self, reader: Reader, write: Sink, shape: Shape, bounds: Bounds) -> Step[None]:
        """Consume the arguments, from one of `starts` on, and write them as JSON."""

    def write(self, arguments: Json) -> str: ...


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escape(text: str) -> str:
    """Text as the inside of a JSON string."""
    return encode_basestring(text)[1:-1]


def load(text: str) -> Any:
    """Parse strict JSON, or raise `ValueError`."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def load_object(text: str) -> Json | None:
    try:
        value = load(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def unquote(quoted: str) -> str:
    """The text of a JSON string, whole or cut off. Half a surrogate pair stays escaped."""
    for whole in (quoted, quoted + '"', quoted.rpartition("\\")[0] + '"'):
        with suppress(ValueError):
            return str(load(whole)).strip().encode(errors="backslashreplace").decode()
    return quoted.strip('"')


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse)
