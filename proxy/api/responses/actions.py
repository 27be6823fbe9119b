"""Calls to `shell`, `local_shell` and `apply_patch`, which have item types of their own.

A model calls each as a function, whose arguments are the item's action. An item must read back as
the call that the model wrote, or its reply would not be recognised. Where the action alone cannot
tell, the item has that call's text too.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import msgspec
from msgspec import Struct

from proxy.api import client_tools
from proxy.api.body import convert
from proxy.api.operation import encode
from proxy.core.items import Call, Result
from proxy.core.request import Json, Tool

_WRITTEN = "model_arguments"


class _Shell(Struct, omit_defaults=True):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _Exec(Struct, omit_defaults=True):
    command: list[str]
    env: dict[str, str] | None = None
    working_directory: str | None = None
    timeout_ms: int | None = None
    user: str | None = None

    def __post_init__(self) -> None:
        self.env = self.env or None


class _Patch(Struct, omit_defaults=True):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    def __post_init__(self) -> None:
        if self.type == "delete_file":
            self.diff = None
        elif self.diff is None:
            raise ValueError("Object missing required field `diff`")


@dataclass(frozen=True, slots=True)
class Kind:
    tool: Tool
    shape: type[Struct]
    field: str
    """The item's field that has the action."""
    defaults: Json
    """What an action has, though the model need not write it."""
    prefix: str


KINDS = {
    "shell": Kind(
        client_tools.SHELL, _Shell, "action", {"timeout_ms": None, "max_output_length": None}, "sh"
    ),
    "local_shell": Kind(
        client_tools.LOCAL_SHELL, _Exec, "action", {"type": "exec", "env": {}}, "lsh"
    ),
    "apply_patch": Kind(client_tools.APPLY_PATCH, _Patch, "operation", {}, "apc"),
}
CALLS = {f"{kind}_call": kind for kind in KINDS}
OUTPUTS = {f"{call}_output" for call in CALLS}


class _Skill(Struct):
    name: str
    description: str
    path: str


class _Environment(Struct):
    type: str
    skills: list[_Skill] | None = None


class _Outcome(Struct):
    type: Literal["exit", "timeout"]
    exit_code: int | None = None


class _Chunk(Struct):
    outcome: _Outcome
    stdout: str = ""
    stderr: str = ""


class _Output(Struct):
    call_id: str | None = None
    id: str | None = None
    output: str | list[_Chunk] | None = None
    status: str | None = None


def definition(kind: str, declared: Json, path: str, mapped: bool) -> Tool | None:
    """None for a hosted tool. One that names no environment is hosted if it is `mapped`."""
    if kind not in KINDS:
        return None
    tool = KINDS[kind].tool
    environment = declared.get("environment") or {"type": "hosted" if mapped else "local"}
    place = convert(environment, _Environment, f"{path}.environment")
    if place.type != "local":
        return None
    if not place.skills:
        return tool
    lines = [f"- {skill.name}, in {skill.path}: {skill.description}" for skill in place.skills]
    lead = "These skills are folders. When one fits the task, first read the SKILL.md in it."
    return replace(tool, description="\n".join([tool.description or "", lead, *lines]))


def is_local(declared: Json) -> bool:
    """Only such a tool may be stored, since a container's settings can hold secrets."""
    match declared:
        case {"type": str(kind), "environment": {"type": place}}:
            return kind in KINDS and place == "local"
        case {"type": str(kind)}:
            return kind in KINDS
    return False


def item_of(kind: str, call: Call) -> Json | None:
    """The item's own fields. None if the arguments make no action, so nothing may be run."""
    if (action := _action(kind, call.arguments)) is None:
        return None
    item = {"call_id": call.id, KINDS[kind].field: KINDS[kind].defaults | action}
    exact = action == msgspec.json.decode(call.arguments)
    return item if exact else item | {_WRITTEN: call.arguments}


def events_of(item: Json) -> Iterator[tuple[str, Json]]:
    """Only a shell's commands have events of their own."""
    for index, command in enumerate(item.get("action", {}).get("commands", ())):
        place = {"command_index": index}
        yield "shell_call_command.added", place | {"command": ""}
        yield "shell_call_command.delta", place | {"delta": command}
        yield "shell_call_command.done", place | {"command": command}


def call_of(kind: str, item: Json, name: str, path: str) -> Call:
    field = KINDS[kind].field
    action = msgspec.to_builtins(convert(item.get(field), KINDS[kind].shape, f"{path}.{field}"))
    written = item.get(_WRITTEN)
    if not isinstance(written, str) or _action(kind, written) != action:
        written = encode(action).decode()
    return Call(convert(item.get("call_id"), str, f"{path}.call_id"), name, written)


def result_of(item: Json, path: str, call_ids: Mapping[str, str]) -> Result:
    """`local_shell` may name its call in `id`, and by the item's id, which `call_ids` maps."""
    wire = convert(item, _Output, path)
    named = convert(wire.call_id or wire.id, str, f"{path}.call_id")
    call_id = call_ids.get(named, named)
    if isinstance(wire.output, list):
        return Result(call_id, "\n\n".join("\n".join(_lines(chunk)) for chunk in wire.output))
    if wire.status == "failed":  # Few templates can show that a result is an error.
        return Result(call_id, f"Error: {wire.output or 'It failed.'}", is_error=True)
    return Result(call_id, "Done." if wire.output is None else wire.output)


def _action(kind: str, arguments: str) -> Json | None:
    try:
        value = msgspec.json.decode(arguments, type=Json)
        if kind == "shell" and isinstance(value.get("commands"), str):
            value["commands"] = [value["commands"]]
        action: Json = msgspec.to_builtins(msgspec.convert(value, KINDS[kind].shape, strict=False))
    except (msgspec.DecodeError, RecursionError):
        return None
    # Left out, an argument such as a folder would make the command do something else.
    unknown = value.keys() - {*KINDS[kind].shape.__struct_fields__, *KINDS[kind].defaults}
    return None if unknown or [] in action.values() else action


def _lines(chunk: _Chunk) -> Iterator[str]:
    if chunk.stdout:
        yield chunk.stdout.removesuffix("\n")
    if chunk.stderr:
        yield from ("[stderr]", chunk.stderr.removesuffix("\n"))
    outcome = chunk.outcome
    yield "[timed out]" if outcome.type == "timeout" else f"[exit code {outcome.exit_code}]"
