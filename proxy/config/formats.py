"""`[formats.tools.NAME]` and `[formats.reasoning.NAME]`: families that the operator declares."""

from typing import Annotated, Literal, Self

from pydantic import StringConstraints, model_validator

from proxy.config.base import Table

Marker = Annotated[str, StringConstraints(pattern=r"\S")]


class ToolFormatSettings(Table):
    """Calls are `section( block(head ARGUMENTS tail) separator block(...) )`."""

    syntax: Literal["json", "python", "parameters", "gemma", "elements"] = "json"
    section: tuple[str, str] = ("", "")
    block: tuple[str, str] = ("", "")
    head: str = ""
    """With `{name}`. Without it, the name is in a JSON object beside the arguments."""
    tail: str = ""
    separator: str = ""
    listed: bool = False
    name_key: str = "name"
    arguments_key: str = "arguments"
    parameter: tuple[Marker, Marker] | None = None
    """For `parameters`: the tags around a value, the first with `{key}`."""
    token: Marker | None = None
    """For `gemma`, what quotes a string. For `elements`, what comes before each tag."""

    @model_validator(mode="after")
    def _fits_the_syntax(self) -> Self:
        if self.syntax != "json" and "{name}" not in self.head:
            raise ValueError("head needs {name}, unless the syntax is json")
        if (self.syntax == "parameters") != (self.parameter is not None):
            raise ValueError('parameter and syntax = "parameters" go together')
        if self.parameter and "{key}" not in self.parameter[0]:
            raise ValueError("the first tag of parameter needs {key}")
        if self.parameter and not (self.tail + self.block[1]).strip():
            raise ValueError("parameters need a tail or a block to close each call")
        if (self.syntax in ("gemma", "elements")) != (self.token is not None):
            raise ValueError('token goes together with syntax = "gemma" or "elements"')
        opener = (self.section[0] + self.block[0] + self.head).strip()
        if opener.startswith("{name}") and not (self.listed and opener == "{name}"):
            raise ValueError("a marker must come before {name}, in section, block or head")
        return self


class ReasoningFormatSettings(Table):
    open: Marker
    close: Marker
    answer: tuple[Marker, Marker] | None = None
    """Markers around the answer."""


class FormatsSettings(Table):
    tools: dict[str, ToolFormatSettings] = {}
    reasoning: dict[str, ReasoningFormatSettings] = {}
