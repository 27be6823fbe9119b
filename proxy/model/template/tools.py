"""Tools in the shapes that templates take, and the text for a template that has none."""

import json
from collections.abc import Callable, Sequence

from proxy.core.items import Call
from proxy.core.request import Json, Tool
from proxy.formats import Formats, ToolFormat


def as_sent(tool: Tool) -> Json:
    function: Json = {"name": tool.name}
    for key in ("description", "parameters", "strict"):
        if (value := getattr(tool, key)) is not None:
            function[key] = value
    return {"type": "function", "function": function}


def filled(tool: Tool) -> Json:
    """With the optional fields that some templates read without asking."""
    return _with_properties(tool, _described)


def flattened(tool: Tool) -> Json:
    """With only a type and a description for each parameter; the description holds the rest."""
    return _with_properties(tool, flat)


SHAPES = (as_sent, filled, flattened)


def describe(tools: list[Json], formats: Formats) -> str:
    """The system text that stands in for a template's own list."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_calls([Call("", "tool_name", '{"parameter_name": "value"}')], formats)
    return (
        f"# Tools\n\nYou can call these tools, each described in JSON:\n\n{listing}\n\n"
        f"Write a call in exactly this form:\n\n{example}"
    )


def write_calls(calls: Sequence[Call], formats: Formats) -> str:
    """Calls of the history in the model's own format, or as bare JSON if it has none."""
    if isinstance(formats.tool, ToolFormat):
        return formats.tool.write(calls)
    return "\n".join(
        f'{{"name": {json.dumps(call.name, ensure_ascii=False)}, "arguments": {call.arguments}}}'
        for call in calls
    )


def _with_properties(tool: Tool, change: Callable[[Json], Json]) -> Json:
    schema = {"type": "object", **(tool.parameters or {})}
    properties = schema.get("properties")
    pairs = properties.items() if isinstance(properties, dict) else ()
    # `true` is a schema too.
    changed = {name: change(spec if isinstance(spec, dict) else {}) for name, spec in pairs}
    return as_sent(Tool(tool.name, tool.description or "", schema | {"properties": changed}))


def _described(spec: Json) -> Json:
    return spec if isinstance(spec.get("description"), str) else spec | {"description": ""}


def flat(spec: Json) -> Json:
    kind = spec.get("type") if isinstance(spec.get("type"), str) else None
    rest = {key: value for key, value in spec.items() if key != "description"}
    words = [str(spec.get("description") or "")]
    if rest != {"type": kind}:
        words.append(f"Schema: {json.dumps(rest, ensure_ascii=False)}")
    return {"type": kind or "any", "description": " ".join(words).strip()}
