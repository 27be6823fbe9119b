"""Abbreviations for the tables of families."""

from dataclasses import replace
from typing import Any

from proxy.formats.definition import Pair, ToolFormat


def tags(name: str, inside: str = "") -> Pair:
    return f"<{name}>{inside}", f"{inside}</{name}>"


def also(form: ToolFormat, *spellings: dict[str, Any]) -> ToolFormat:
    """Add variants, each given by the fields in which it differs."""
    drifted = replace(form, drifted=True)
    return replace(form, variants=tuple(replace(drifted, **fields) for fields in spellings))


def proper(**fields: object) -> dict[str, Any]:
    """A variant that is no drift: some model of the family is taught it."""
    return {"drifted": False, **fields}
