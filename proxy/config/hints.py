"""What to say of a key that its table does not have: the nearest one, or where it belongs."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel

_MOST_HOMES = 4


def hint(root: type[BaseModel], place: Sequence[str | int]) -> str:
    """The end of the message for the unknown key at `place`. It may be empty."""
    key, table = str(place[-1]).lower().replace("-", "_"), root
    for part in place[:-1]:  # Indexes and free names are stepped over.
        if field := table.model_fields.get(str(part)):
            table = next(tables_in(field.annotation), table)
    if not get_close_matches(key, table.model_fields, 1, 0.8):
        everywhere = list(_keys(root))
        inside = [entry for entry in everywhere if table in entry[2] and table is not root]
        for keys in inside, everywhere:
            known = {name for name, _, _ in keys}
            names = [key] if key in known else get_close_matches(key, known, 1, 0.85)
            homes = [
                home if name == key else f"{home} as {name}"
                for name, home, _ in keys
                if name in names
            ]
            if homes:
                return "; it belongs " + " or ".join(homes[:_MOST_HOMES])
    nearest = get_close_matches(key, table.model_fields, 1, 0.6)
    return "".join(f"; did you mean {name}?" for name in nearest)


def _keys(
    table: type[BaseModel],
    path: str = "",
    home: str = "at the top, before any table",
    above: tuple[type[BaseModel], ...] = (),
) -> Iterator[tuple[str, str, tuple[type[BaseModel], ...]]]:
    """Every key, with where it is written and the tables above that place. The outer come first."""
    for name in table.model_fields:
        yield name, home, above
    for name, field in table.model_fields.items():
        kind = get_origin(field.annotation)
        inner = f"{path}{name}.NAME" if kind in (dict, Mapping) else path + name
        header = f"in [[{inner}]]" if kind is tuple else f"in [{inner}]"
        for each in tables_in(field.annotation):
            yield from _keys(each, f"{inner}.", header, (*above, table))


def tables_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from tables_in(argument)
