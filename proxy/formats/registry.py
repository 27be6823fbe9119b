"""Every format by name: those built in, those the operator declares, and those of other packages.

Names match whatever their case, and `-` and `.` count as `_`. A declared or installed format takes
the place of a built-in one with the same name.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from proxy.config.formats import FormatsSettings, ReasoningFormatSettings, ToolFormatSettings
from proxy.core.errors import ConfigError
from proxy.formats.definition import Envelope, Format, ReasoningFormat, ToolFormat, Wrapper
from proxy.formats.families import REASONING_FORMATS, TOOL_FORMATS
from proxy.formats.opaque import OpaqueFormat
from proxy.formats.syntax import (
    ElementSyntax,
    GemmaSyntax,
    JsonSyntax,
    ParameterSyntax,
    PythonSyntax,
    Syntax,
)

F = TypeVar("F", bound=Format)

_RESERVED = ("auto", "passthrough", "hf", "response_template")


class Registry:
    def __init__(self, settings: FormatsSettings | None = None) -> None:
        settings = settings or FormatsSettings()
        installed = [_installed(point) for point in entry_points(group="proxy.tool_parsers")]
        tools = [declared_tool(*entry) for entry in settings.tools.items()]
        reasonings = [_declared_reasoning(*entry) for entry in settings.reasoning.items()]
        self._tools = _Names[ToolFormat | OpaqueFormat]("tool", TOOL_FORMATS, [*installed, *tools])
        self._reasonings = _Names("reasoning", REASONING_FORMATS, reasonings)
        self.tools = self._tools.formats
        self.reasonings = self._reasonings.formats

    def tool(self, name: str) -> ToolFormat | OpaqueFormat | None:
        """None for "passthrough"."""
        return self._tools.find(name)

    def reasoning(self, name: str) -> ReasoningFormat | None:
        """None for "passthrough"."""
        return self._reasonings.find(name)

    def rows(self) -> list[tuple[str, str, str, str]]:
        """The kind, name, aliases and models of each format."""
        return [
            (names.kind, form.name, ", ".join(form.aliases), form.used_by)
            for names in (self._tools, self._reasonings)
            for form in sorted(names.formats, key=lambda form: form.name)
        ]


class _Names(Generic[F]):
    def __init__(self, kind: str, built_in: Iterable[F], added: Iterable[F]) -> None:
        self.kind = kind
        by_name = {_normal(form.name): form for form in (*built_in, *added)}
        if reserved := by_name.keys() & _RESERVED:
            raise ConfigError(f"a {kind} format cannot be named {reserved.pop()!r}")
        self.formats = tuple(by_name.values())
        self._names = {_normal(x): form for form in self.formats for x in form.aliases} | by_name

    def find(self, name: str) -> F | None:
        key = _normal(name)
        if key == "passthrough":
            return None
        if key in self._names:
            return self._names[key]
        if key in _RESERVED:
            raise ConfigError(
                f'{self.kind}_format = "{name}" names no format. Leave it at "auto", '
                "which uses the model's response_template if it has one"
            )
        nearest = "".join(get_close_matches(key, self._names, 1, cutoff=0.75))
        raise ConfigError(
            f"{self.kind}_format {name!r} is not a format that the proxy reads"
            + (f"; did you mean {nearest!r}? " if nearest else ". ")
            + '`proxy formats` lists them. If the engine has this parser, set protocol = "chat" '
            "and let the engine read the output"
        )


def _normal(name: str) -> str:
    return re.sub(r"[-.]", "_", name.lower())


def _installed(point: EntryPoint) -> ToolFormat | OpaqueFormat:
    try:
        form = point.load()
    except Exception as error:
        raise ConfigError(f"the tool parser {point.value} cannot be loaded: {error!r}") from error
    if not isinstance(form, ToolFormat | OpaqueFormat):
        raise ConfigError(f"the tool parser {point.value} must be a proxy.formats.OpaqueFormat")
    return replace(form, name=point.name)


def declared_tool(name: str, table: ToolFormatSettings) -> ToolFormat:
    syntax: Syntax = PythonSyntax() if table.syntax == "python" else JsonSyntax()
    if table.parameter:
        opener, closer = table.parameter
        tag = closer.rstrip()
        types = ("true", "false") if "{type}" in opener else None
        syntax = ParameterSyntax(opener, tag, after=closer[len(tag) :], types=types)
    elif table.token:
        syntax = (GemmaSyntax if table.syntax == "gemma" else ElementSyntax)(table.token)
    opener = (table.section[0] + table.block[0] + table.head).strip()
    return ToolFormat(
        name=name,
        used_by="declared in the configuration",
        syntax=syntax,
        section=table.section,
        block=table.block,
        head=table.head,
        tail=table.tail,
        separator=table.separator,
        listed=table.listed,
        envelope=None if "{name}" in table.head else Envelope(table.name_key, table.arguments_key),
        marked=opener not in ("", "{name}"),
    )


def _declared_reasoning(name: str, table: ReasoningFormatSettings) -> ReasoningFormat:
    return ReasoningFormat(
        name=name,
        used_by="declared in the configuration",
        open=table.open,
        close=table.close,
        wrapper=Wrapper(*table.answer) if table.answer else None,
    )
