"""What outlives a reload: connections, caches and counts.

A reload builds everything again from the new settings, just as the start did. Whatever is worth
keeping is built through `keep`, which hands back the running one if it was made from the same
inputs. A part is closed when the last configuration that holds it is, so a reload that fails closes
only what it opened.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import structlog
from pydantic import BaseModel

from proxy.config.files import Versions

log = structlog.get_logger("proxy.app")

T = TypeVar("T")


class Keep(Protocol):
    def __call__(
        self,
        name: Hashable,
        build: Callable[[], T],
        inputs: object = None,
        close: Callable[[T], object] | None = None,
    ) -> T: ...


@dataclass(eq=False, slots=True)
class _Part:
    name: Hashable
    inputs: object
    value: Any
    close: Callable[[Any], object] | None
    holders: int = 0


class Parts:
    """The parts that one configuration holds."""

    def __init__(
        self, files: Versions | None = None, beside: Parts | None = None, owner: Hashable = None
    ) -> None:
        """It shares with `beside` and all that share with that, where the `owner` is the same."""
        self.files = files or {}
        self._open: list[_Part] = beside._open if beside else []
        self._preferred = set(map(id, beside._held)) if beside else set()
        self._owner = owner
        self._held: list[_Part] = []

    def keep(
        self,
        name: Hashable,
        build: Callable[[], T],
        inputs: object = None,
        close: Callable[[T], object] | None = None,
        fits: Callable[[T], bool] = lambda _: True,
    ) -> T:
        """The open part of this name whose `inputs` were equal, or else a new one. A file that the
        inputs name counts with its content. `close` may be a coroutine function."""
        name, inputs = (self._owner, name), (inputs, dict(self._files_in(inputs)))
        same = [each for each in self._open if (each.name, each.inputs) == (name, inputs)]
        same.sort(key=lambda each: id(each) not in self._preferred)
        if (part := next((each for each in same if fits(each.value)), None)) is None:
            self._open.append(part := _Part(name, inputs, build(), close))
        if part not in self._held:
            part.holders += 1
            self._held.append(part)
        return cast(T, part.value)

    def of(self, kind: type[T]) -> list[T]:
        return [part.value for part in self._held if isinstance(part.value, kind)]

    def named(self, name: Hashable) -> list[Any]:
        """The open parts of this name, whichever configuration holds them."""
        return [part.value for part in self._open if part.name == (self._owner, name)]

    async def aclose(self) -> None:
        """Let go of every part, the last first."""
        while self._held:
            part = self._held.pop()
            part.holders -= 1
            if part.holders:
                continue
            self._open.remove(part)
            try:
                if part.close and inspect.isawaitable(closing := part.close(part.value)):
                    await closing
            except Exception:
                log.exception("part failed to close", kind=type(part.value).__name__)

    def _files_in(self, value: object) -> Iterator[tuple[str, Hashable]]:
        if isinstance(value, BaseModel):
            value = dict(value)
        if isinstance(value, Mapping | list | tuple):
            for member in value.values() if isinstance(value, Mapping) else value:
                yield from self._files_in(member)
        elif isinstance(value, str | Path) and str(value) in self.files:
            yield str(value), self.files[str(value)]


def without(table: BaseModel, *keys: str) -> dict[str, object]:
    """A table's keys, as inputs, but for those that a part does not depend on."""
    return {key: (value, key in table.model_fields_set) for key, value in table if key not in keys}
