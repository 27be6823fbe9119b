"""What a request asks of a grammar, and nothing else of it: equal wants share one grammar."""

from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

from proxy.core.request import Constraint, Json, Request, Tool

Start: TypeAlias = Literal["open", "undecided", "gated", "closed", "raw"]
"""Where the grammar begins: in a thought, before a possible one, right at the end of one (as when
the worker waits it out), in the reply proper, or in a completion, which has no markup."""
Level: TypeAlias = Literal["auto", "function", "parameter"]

_ANY_OBJECT = {"type": "object"}
_NOTHING = {"type": "object", "additionalProperties": False}
_MORE_KEYS = (
    *("required", "additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if"),
)


@dataclass(frozen=True, slots=True)
class Callee:
    name: str
    schema: Json
    strict: bool = False


@dataclass(frozen=True, slots=True)
class Wanted:
    callees: tuple[Callee, ...]
    """With none, no call may be written."""
    barred: tuple[str, ...]
    """The names of the request's other tools."""
    forced: bool
    parallel: bool
    answer: Constraint | None
    start: Start
    prefilled: bool
    """The prompt already holds the start of the answer."""
    in_run: bool = False
    """The prompt ends inside a run of calls, where the next one begins."""
    then_free: bool = False
    """After the calls that are `forced`, anything may follow that could without."""

    @property
    def param(self) -> str:
        """The field to blame when the whole is refused."""
        return self.answer.param if self.answer else "tools"

    def stricter(self) -> Self:
        """The same with every shape a promise, for output that no grammar has bound."""
        answer = self.answer and replace(self.answer, strict=True)
        bound = tuple(
            x if x.schema is _ANY_OBJECT else replace(x, strict=True) for x in self.callees
        )
        return replace(self, answer=answer, callees=bound)

    def looser(self) -> Self | None:
        """The same with any arguments for the tools that are not strict, if that changes it.

        Such a tool must not get a request refused for a quirk of a syntax or of the compiler.
        """
        callees = tuple(
            x if x.strict or x.schema is _NOTHING else Callee(x.name, _ANY_OBJECT)
            for x in self.callees
        )
        return None if callees == self.callees else replace(self, callees=callees)


def callees(request: Request, level: Level) -> tuple[Callee, ...]:
    """The tools that may be called, each with as much of its schema as binds."""
    choice = request.tool_choice
    forced = choice.mode == "required"
    return tuple(
        _callee(tool, level == "parameter" or (forced and tool.strict is None))
        for tool in request.tools
        if choice.allows(tool.name)
    )


def _callee(tool: Tool, bind: bool) -> Callee:
    given = tool.parameters or {}
    # `{"type": "object"}` says nothing, while empty `properties` is how clients write "none".
    empty = not given or given.get("properties") == {}
    if empty and all(given.get(key, False) in (False, []) for key in _MORE_KEYS):
        return Callee(tool.name, _NOTHING, bool(tool.strict))
    if tool.strict or bind:
        return Callee(tool.name, given, bool(tool.strict))
    return Callee(tool.name, _ANY_OBJECT)
