"""Messages' `context_management` and `compaction`: what they ask for, and what they report."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from proxy.api.body import convert, invalid
from proxy.api.messages.tools import Tools
from proxy.api.summaries import Summary, lost
from proxy.core.edits import ClearResults, Compact, Edits
from proxy.core.events import Clearance
from proxy.core.items import Text
from proxy.core.request import Json

_THINKING, _TOOL_USES = "clear_thinking_20251015", "clear_tool_uses_20250919"
_Count = Annotated[int, Meta(ge=0)]


class _Tokens(Struct):
    type: Literal["input_tokens"]
    value: _Count


class _Uses(Struct):
    type: Literal["tool_uses"]
    value: _Count


class _Trigger(Struct):
    type: Literal["input_tokens", "tool_uses"]
    value: _Count


class _Turns(Struct):
    type: Literal["thinking_turns", "all"]
    value: Annotated[int, Meta(ge=1)] = 1


class _ClearThinking(Struct):
    keep: Literal["all"] | _Turns | None = None


class _ClearToolUses(Struct):
    trigger: _Trigger | None = None
    keep: _Uses | None = None
    clear_at_least: _Tokens | None = None
    exclude_tools: frozenset[str] | None = None
    clear_tool_inputs: bool | frozenset[str] | None = None


class _Compact(Struct):
    trigger: _Tokens | None = None
    instructions: str | None = None
    pause_after_compaction: bool | None = None


class _ToolChange(Struct):
    type: Literal["tool_addition", "tool_removal"]


class ContextManagement(Struct):
    edits: Annotated[tuple[Json, ...], Meta(max_length=16)] | None = None


class Summarize(Struct):
    type: Literal["summarize"]
    instructions: str | None = None


def read_edits(
    asked: Sequence[Json], summarize: Summarize | None, warnings: list[str]
) -> tuple[Edits | None, bool | None]:
    """The edits, and whether the thoughts that they leave must stay in the prompt."""
    if summarize:
        if asked:
            raise invalid("compaction", "It cannot be combined with context_management.")
        return Edits(compact=Compact(instructions=_words(summarize.instructions))), None
    thoughts = compact = keep = None
    results = []
    for index, edit in enumerate(asked):
        path = f"context_management.edits[{index}]"
        kind = convert(edit.get("type"), str, f"{path}.type")
        if (kind == _THINKING and keep) or (kind == "compact_20260112" and compact):
            raise invalid(f"{path}.type", f"There can be only one {kind}.")
        if kind == _THINKING:
            turns = convert(edit, _ClearThinking, path).keep or _Turns("thinking_turns")
            keep = True
            thoughts = None if isinstance(turns, str) or turns.type == "all" else turns.value
        elif kind == _TOOL_USES:
            results.append(_results(convert(edit, _ClearToolUses, path)))
        elif kind == "compact_20260112":
            wire = convert(edit, _Compact, path)
            trigger = wire.trigger.value if wire.trigger else 150_000
            pause = bool(wire.pause_after_compaction)
            compact = Compact(trigger, pause, more=_words(wire.instructions))
        else:
            warnings.append(f"not supported, and ignored: context_management ({kind[:80]})")
    any_edit = thoughts or results or compact
    return Edits(thoughts, tuple(results), compact) if any_edit else None, keep


def read_summary(block: Json, path: str, tools: Tools) -> Iterator[Text]:
    if (content := block.get("content")) is None:
        return
    readable = isinstance(content, str) and content.strip()
    yield Summary("user", content) if readable else lost("messages: a compaction", tools.warnings)
    path = f"{path}.tool_changes"
    for index, change in enumerate(convert(block.get("tool_changes") or [], list[Json], path)):
        convert(change, _ToolChange, f"{path}[{index}]")
        if line := tools.change(change, f"{path}[{index}]"):
            yield Text("system", line)


def summary_block(edits: Edits | None) -> Json:
    """Before its content. One that was asked for alone has a signature, which nothing checks."""
    alone = edits and edits.compact and edits.compact.trigger is None
    return {"type": "compaction", "content": None} | ({"signature": "summary.v1"} if alone else {})


def applied(cleared: Sequence[Clearance]) -> Json:
    names = {"thoughts": (_THINKING, "thinking_turns"), "results": (_TOOL_USES, "tool_uses")}
    edits = []
    for each in cleared:
        kind, unit = names[each.kind]
        counts = {f"cleared_{unit}": each.count, "cleared_input_tokens": each.tokens}
        edits.append({"type": kind} | counts)
    return {"applied_edits": edits}


def _results(wire: _ClearToolUses) -> ClearResults:
    trigger = wire.trigger or _Trigger("input_tokens", 100_000)
    return ClearResults(
        trigger.value,
        "tokens" if trigger.type == "input_tokens" else "calls",
        wire.keep.value if wire.keep else 3,
        wire.clear_at_least.value if wire.clear_at_least else 0,
        wire.exclude_tools or frozenset(),
        wire.clear_tool_inputs or False,
    )


def _words(instructions: str | None) -> str | None:
    return (instructions or "").strip() or None
