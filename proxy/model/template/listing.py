"""Makes a template show all that a tool's schema says.

Many templates print only the keywords that they know. A part of a schema is lost if the prompt is
the same without it. References are then inlined, and what is still lost goes as JSON into the
nearest description that the template prints. A tool that loses nothing is left as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from proxy.core.request import Json, Tool
from proxy.formats.probes import PROBE_TOOL
from proxy.formats.syntax.base import dump
from proxy.model.template.probe import USER, Probe
from proxy.model.template.schemas import essence, inlined
from proxy.model.template.tools import as_sent, flat
from proxy.store.cache import Cache

_BUDGET = 8 << 20
"""Characters rendered for one list of tools. What is not tried by then counts as lost."""
_CACHE_BYTES = 8 << 20
_SLACK = 8
"""Without a part that it shows, a template may write a little more, such as a `?`."""
_NOTE = "Znote"
_BARE: Json = PROBE_TOOL.parameters or {}
_UNREQUIRED = {key: value for key, value in _BARE.items() if key != "required"}
_DEEP = {"type": "object", "properties": {"type": {"type": "integer", "zkeyword": 1}}}
_RICH = _BARE | {
    "properties": {
        "type": _DEEP,
        "zlist": {"type": "array", "items": _DEEP},
        "zref": {"$ref": "#"},
    },
    "zkeyword": 1,
}


class Listing:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._done = Cache[bytes]("listings", _CACHE_BYTES)
        self.mute = probe.lists_tools and not probe.shows([USER], str(PROBE_TOOL.description))
        """It prints no tool's description, which is the last place for what it loses."""
        self.lossy = probe.lists_tools and bool(_Trial(probe).lost(_RICH, lambda whole: whole))

    def complete(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        if not self.lossy:
            return tools
        key = msgspec.json.encode(tools)
        if (done := self._done.get(key)) is None:
            done = msgspec.json.encode([*map(_Trial(self._probe).complete, tools)])
            self._done.put(key, done, len(done))
        return msgspec.json.decode(done, type=list[Tool])


class _Trial:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._left = _BUDGET

    def complete(self, tool: Tool) -> Tool:
        if not tool.parameters or (noted := self._noted(tool)) == tool:
            return tool
        plain = inlined(tool.parameters)
        return noted if plain == tool.parameters else self._noted(replace(tool, parameters=plain))

    def lost(self, schema: Json, frame: Callable[[Json], Json]) -> Json:
        """The keywords of `schema` that lose a part, where `frame` makes it a tool's parameters."""
        text = self._render(frame(schema))

        def shown(key: str) -> bool:
            for less in _without_a_part(schema, key):
                other = self._render(frame(less))
                if self._left < 0 or other == text or len(other) > len(text) + _SLACK:
                    return False
            return True

        return {key: value for key, value in schema.items() if not (text and shown(key))}

    def _noted(self, tool: Tool) -> Tool:
        schema = dict(tool.parameters or {})
        rest = {key: value for key, value in essence(schema).items() if key != "type"}
        homeless: Json = {}
        if isinstance(specs := schema.get("properties"), dict):
            schema["properties"] = specs = dict(specs)
            rest.pop("properties")
            for name, spec in specs.items():
                if (noted := self._parameter(name, spec)) is None:
                    homeless[name] = essence(spec, name) if isinstance(spec, dict) else spec
                else:
                    specs[name] = noted
        # One parameter stands for all that are required, since each is tried alone.
        required, known = rest.get("required"), specs if isinstance(specs, dict) else {}
        if isinstance(required, list) and known.keys() - homeless >= {*map(str, required)}:
            rest["required"] = _BARE["required"]
        lost = self.lost(rest, lambda part: _UNREQUIRED | part)
        lost |= {"required": required} if "required" in lost else {}
        lost |= {"properties": homeless} if homeless else {}
        description = _with_note(tool.description, lost) if lost else tool.description
        return replace(tool, description=description, parameters=schema)

    def _parameter(self, name: str, spec: Any) -> Any:
        """None if the template has no place for what it loses of this parameter."""

        def frame(part: Json) -> Json:
            # Some templates fail on a parameter without a description.
            return _BARE | {"properties": _BARE["properties"] | {name: {"description": ""} | part}}

        given = spec if isinstance(spec, dict) else {}
        said = essence(given, name)
        lost = self.lost(said, frame)
        if said and not lost and self._render(frame(given)):
            return spec
        for form in given, said:
            if _NOTE in self._render(frame(form | {"description": _NOTE})):
                note = {"description": _with_note(given.get("description"), lost)}
                return form | note if lost else form
        # It fails on this schema, or drops this parameter's description.
        return flat(said) if _NOTE in self._render(frame(flat({"description": _NOTE}))) else None

    def _render(self, parameters: Json) -> str:
        """Empty if the template fails."""
        if self._left < 0:
            return ""
        text = self._probe.render(
            [USER], tools=[as_sent(replace(PROBE_TOOL, parameters=parameters))]
        )
        self._left -= max(len(text), 1000)
        return text


def _without_a_part(holder: Any, key: Any) -> Iterator[Any]:
    """Copies of a JSON object or array, each without one of the smallest parts under `key`."""
    value = holder[key]
    keys = [*value] if isinstance(value, dict) else []
    if isinstance(value, list):
        ends = (0, len(value) - 1)  # They stand for a whole list of plain values.
        keys = [at for at, each in enumerate(value) if at in ends or isinstance(each, dict)]
    if not keys:
        copy = holder.copy()
        del copy[key]
        yield copy
    for inner in keys:
        for less in _without_a_part(value, inner):
            copy = holder.copy()
            copy[key] = less
            yield copy


def _with_note(description: object, lost: Json) -> str:
    return f"{description or ''} Schema: {dump(lost)}".strip()
