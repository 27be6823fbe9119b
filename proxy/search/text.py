"""What a model reads of tools that are not in its prompt's head.

A tool is announced in one line that depends on the tool alone, so a history reads the same at every
turn, and the lines themselves say which tools the model has seen.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from proxy.core.request import SearchKind as SearchKind
from proxy.core.request import Tool

RESULTS = 5
"""The most tools that one search gives."""
_AVAILABLE = "Tool available: "
_LINE = re.compile(rf'^{_AVAILABLE}\{{"name": "([^"\n]+)"(.*)\}}$', re.MULTILINE)
_PURPOSE_CHARS = 300
_MAX_GROUPS = 100
_ARGUMENTS = {
    "query": "A few English keywords for the task, or a tool's name.",
    "pattern": "A regular expression that matches the tool's name, description or parameters.",
}


def definition(tool: Tool) -> str:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    described = {"description": tool.description} if tool.description else {}
    return _line({"name": tool.name} | described | {"parameters": parameters})


def reference(name: str) -> str:
    """For a tool whose definition is not at hand."""
    return _line({"name": name})


def removal(name: str) -> str:
    return f"Tool no longer available: {name}"


def found(lines: Iterable[str]) -> str:
    """A search's result."""
    return "\n".join(lines) or "No tool matches. Other words may find one."


def announced(text: str) -> list[str]:
    """The names of the tools whose whole lines are in `text`."""
    return [match[1] for match in _LINE.finditer(text)]


def resolved(text: str, tools: Mapping[str, Tool]) -> str:
    """A search's result, with a definition in the place of each reference to one of `tools`."""

    def whole(line: re.Match[str]) -> str:
        return line[0] if line[2] or line[1] not in tools else definition(tools[line[1]])

    return _LINE.sub(whole, text, count=RESULTS)


def group(label: str, purpose: str | None, names: Sequence[str]) -> str:
    """A line on what some tools are for. For want of a purpose, it has a spread of their names."""
    if not (purpose and purpose.strip()):
        purpose = f"tools such as {', '.join(names[:: len(names) // 8 + 1])}"
    if len(purpose := " ".join(purpose.split())) > _PURPOSE_CHARS:
        purpose = f"{purpose[:_PURPOSE_CHARS]}..."
    return f"- {label}: {purpose}"


def search_tool(name: str, kind: SearchKind, groups: Sequence[str]) -> Tool:
    lines = [
        "Find more tools. Search here before you conclude that no tool fits a task. The result "
        "has the best matches, which you can then call like any other tool.",
        *(["There are tools for:"] if groups else []),
        *groups[:_MAX_GROUPS],
        *(["- and more"] if groups[_MAX_GROUPS:] else []),
    ]
    properties = {kind: {"type": "string", "description": _ARGUMENTS[kind]}}
    parameters = {"type": "object", "properties": properties, "required": [kind]}
    return Tool(name, "\n".join(lines), parameters)


def _line(fields: Mapping[str, object]) -> str:
    return _AVAILABLE + json.dumps(fields, ensure_ascii=False)
