"""Abbreviations for the tables of families."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from proxy.formats.definition import Pair, ReasoningFormat, ToolFormat

_PLAIN = ToolFormat(name="")


@dataclass(frozen=True)
class Family:
    """The start of a row: what a format is called, and who uses it."""

    names: str
    """Its name and then its aliases, with spaces between."""
    used_by: str
    models: str
    """A regex for their names."""

    def thinks(self, markers: Pair = ("<think>", "</think>"), **fields: Any) -> ReasoningFormat:
        return ReasoningFormat(**self._naming(), open=markers[0], close=markers[1], **fields)

    def calls(
        self, like: ToolFormat = _PLAIN, also: Iterable[dict[str, Any]] = (), **fields: Any
    ) -> ToolFormat:
        """It is written `like` another but for `fields`, and is `also` read in other spellings."""
        form = replace(like, **self._naming(), **fields)
        return varied(form, *also) if also else form

    def _naming(self) -> dict[str, Any]:
        names = tuple(self.names.split())
        users = {"used_by": self.used_by, "models": self.models}
        return {"name": names[0], "aliases": names[1:], **users}


def tags(name: str, inside: str = "") -> Pair:
    return f"<{name}>{inside}", f"{inside}</{name}>"


def varied(form: ToolFormat, *spellings: dict[str, Any]) -> ToolFormat:
    """Add variants, each given by the fields in which it differs."""
    drifted = replace(form, drifted=True)
    return replace(form, variants=tuple(replace(drifted, **fields) for fields in spellings))


def proper(**fields: object) -> dict[str, Any]:
    """A variant that is no drift: some model of the family is taught it."""
    return {"drifted": False, **fields}
