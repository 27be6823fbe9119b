"""The requests: a JSONL file of Chat Completions bodies, ours or the operator's.

Ours, in `requests.jsonl`, were written and labelled by a model.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from proxy.config.text import read_text
from proxy.core.errors import ConfigError
from proxy.core.request import Json

_BUILT_IN = Path(__file__).with_name("requests.jsonl")
_BUILT_IN_TOKENS = 1024


class _Label(Struct, forbid_unknown_fields=True):
    name: str = ""
    due: Annotated[int, Meta(ge=0)] | None = None


class _Function(Struct):
    name: str
    parameters: Json | None = None


class _Tool(Struct):
    type: str = "function"
    function: _Function | None = None


class _Schema(Struct):
    schema: Json | None = None


class _Format(Struct):
    type: str = "text"
    json_schema: _Schema = field(default_factory=_Schema)


class _Line(Struct):
    """The fields that bear on the verdict. The server is sent the others too."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    verify: _Label = field(default_factory=_Label)
    tools: list[_Tool] | None = None
    tool_choice: str | _Tool | None = None
    parallel_tool_calls: bool | None = None
    response_format: _Format | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    n: Literal[1] | None = None


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    body: Json
    tools: dict[str, Json | None]
    """The schema of each tool's arguments."""
    choice: str
    """`auto`, `none` or `required`."""
    named: str | None
    parallel: bool
    due: int | None
    """The calls that a good reply makes, if that is known."""
    answer: Json | None
    """The schema of the content."""
    max_tokens: int | None
    greedy: bool


def read_cases(path: Path | None, max_tokens: int | None, extra: str) -> list[Case]:
    """`max_tokens`, and the fields of the JSON object `extra`, replace those of each line."""
    try:
        overrides = msgspec.json.decode(extra, type=Json)
    except ValueError as error:
        raise ConfigError(f"--extra should be a JSON object: {error}") from None
    if max_tokens or not (path or "max_completion_tokens" in overrides):
        limit = max_tokens or _BUILT_IN_TOKENS
        overrides = {"max_tokens": limit, "max_completion_tokens": None} | overrides
    cases = []
    # `splitlines` would also split at separators that JSON allows inside a string.
    for number, line in enumerate(read_text(path or _BUILT_IN).split("\n"), 1):
        try:
            if line.strip():
                body = msgspec.json.decode(line, type=Json)
                cases.append(_case({"temperature": 0} | body | overrides, f"line {number}"))
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path or 'the built-in set'}, line {number}: {error}") from None
    if not cases:
        raise ConfigError(f"{path} holds no request")
    return cases


def _case(body: Json, place: str) -> Case:
    line = msgspec.convert(body, _Line)
    tools = {}
    for tool in line.tools or ():
        if tool.type != "function" or tool.function is None:
            raise ValueError("every tool must be a function, since a server may run other kinds")
        tools[tool.function.name] = tool.function.parameters
    for message in line.messages:
        if message.get("role") == "_input":  # The K2 Vendor Verifier's data has this role.
            message["role"] = "system"

    choice, named = line.tool_choice or "auto", None
    if isinstance(choice, _Tool):
        named = choice.function.name if choice.function else None
        choice = "required" if named else "auto"
    due = line.verify.due
    answer = None
    if line.response_format and line.response_format.type in ("json_schema", "json_object"):
        answer = line.response_format.json_schema.schema or {"type": "object"}
    ours = ("verify", "stream", "stream_options")
    sent = {key: value for key, value in body.items() if key not in ours and value is not None}
    return Case(
        name=line.verify.name or place,
        body=sent | {"messages": line.messages},
        tools=tools,
        choice=choice,
        named=named,
        parallel=line.parallel_tool_calls is not False,
        due={"required": 1, "none": 0}.get(choice) if due is None else due,
        answer=answer,
        max_tokens=line.max_completion_tokens or line.max_tokens,
        greedy=line.temperature == 0,
    )
