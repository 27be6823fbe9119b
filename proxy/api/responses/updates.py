"""The input items that change a conversation's tools or settings from where they stand."""

from collections.abc import Iterator

from msgspec import Struct

from proxy.api.body import convert, invalid
from proxy.api.responses.tools import Placed, Reference, Tools
from proxy.core.request import Json


class _Entry(Struct):
    definition: Json | None = None
    reference: Reference | None = None


class _Update(Struct):
    add: list[_Entry] | None = None
    remove: list[Reference] | None = None
    replace: list[_Entry] | None = None


def placed(item: Json, path: str) -> list[Placed]:
    """The `tools` of an item."""
    tools = convert(item.get("tools"), list[Json], f"{path}.tools")
    return [(f"{path}.tools[{index}]", tool) for index, tool in enumerate(tools)]


def update_tools(item: Json, path: str, tools: Tools) -> Iterator[str]:
    """Apply a `configuration_update`'s tools, and give the lines that tell the model."""
    path = f"{path}.tools"
    wire = convert(item.get("tools") or {}, _Update, path)
    if wire.replace is None:
        for index, reference in enumerate(wire.remove or ()):
            yield from tools.change(reference, f"{path}.remove[{index}]", on=False)
        yield from _added(wire.add or [], f"{path}.add", tools)
    elif wire.add or wire.remove:
        raise invalid(f"{path}.replace", "It cannot be combined with add or remove.")
    else:
        removals = tools.clear()
        added = [*_added(wire.replace, f"{path}.replace", tools)]
        yield from (line for name, line in removals.items() if name in tools.own.removed)
        yield from added


def _added(entries: list[_Entry], path: str, tools: Tools) -> Iterator[str]:
    places = [(f"{path}[{index}]", entry) for index, entry in enumerate(entries)]
    yield from tools.add((f"{at}.definition", x.definition) for at, x in places if x.definition)
    for at, entry in places:
        if entry.reference:
            yield from tools.change(entry.reference, f"{at}.reference", on=True)
        elif not entry.definition:
            tools.warnings.append("input: a tool with no definition or reference was left out")
