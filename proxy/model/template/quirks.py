"""What a template takes and keeps, learned by rendering probes once, at start-up.

Every field is true, or at its default, for a template that renders any conversation whole.
"""

from dataclasses import dataclass, replace
from typing import Literal

from proxy.core.request import Json
from proxy.formats import Formats, ToolFormat
from proxy.model.template.probe import (
    AGAIN,
    ANSWER,
    ASK,
    ATOM,
    CALL,
    DONE,
    OTHER_CALL,
    OTHER_VALUE,
    RESULT,
    RULE,
    THOUGHT,
    USER,
    VALUE,
    Probe,
    calling,
    past_shared,
    result,
    say,
)

THOUGHT_PART = "part"
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")


@dataclass(frozen=True, slots=True)
class Quirks:
    system: bool = True
    system_before_others: bool = True
    """A system message survives when the last message is not the user's."""
    second_system: bool = True
    late_system: bool = True
    hoists_system: bool = False
    """A late system message is written at the prompt's start."""
    repeats: bool = True
    """One role may speak twice in a row."""
    assistant_first: bool = True
    without_user: bool = True
    user_after_calls: bool = True
    silence: str = ""
    """The least that an assistant may say."""
    thought: str | None = "reasoning_content"
    """The key that earlier reasoning goes under, or `THOUGHT_PART` for a part of the content."""

    calls: Literal["object", "string"] | None = "object"
    """How it takes arguments. None if it does not write calls."""
    long_ids: bool = True
    parallel: bool = True
    text_with_calls: bool = True
    text_with_old_calls: bool = True
    """The same, once the assistant has answered."""
    thought_with_text: bool = True
    """A message with calls may have both."""
    call_start: str | None = None
    """What it writes first of a run of calls."""
    results: bool = True
    result_needs_name: bool = False
    stray_results: bool = True
    """A result survives without a call before it."""


def learn(probe: Probe, formats: Formats, thinking: Json) -> Quirks:
    """`thinking` holds the variables that switch reasoning on."""
    if not probe.shows([USER], ASK):
        return Quirks()
    system, answer, again = say("system", RULE), say("assistant", ANSWER), say("user", AGAIN)
    second = say("system", DONE)
    quirks = _learn_calls(probe, formats)
    call = calling(CALL, parsed=quirks.calls == "object") if quirks.calls else answer
    answered = result() | ({"name": CALL.name} if quirks.result_needs_name else {})
    round = [call, answered] if quirks.results else [call]
    said = VALUE if quirks.calls else ANSWER
    thought = _thought_key(probe, formats, round, thinking)
    both = call | {"content": ANSWER, thought or "": THOUGHT}
    return replace(
        quirks,
        system=probe.shows([system, USER], RULE),
        system_before_others=probe.shows([system, USER, *round], RULE),
        second_system=probe.shows([system, second, USER], RULE, DONE),
        late_system=all(
            probe.shows([system, USER, answer, second, again], word) for word in (RULE, DONE)
        )
        and probe.shows([USER, second], DONE),
        hoists_system=DONE in probe.render([USER, answer, second, again]).partition(ANSWER)[0],
        repeats=probe.shows([USER, again], ASK, AGAIN)
        and probe.shows([USER, answer, say("assistant", DONE), again], ANSWER, DONE),
        assistant_first=probe.shows([answer, USER], ANSWER)
        and probe.shows([*round, answer, USER] if quirks.results else [call, USER], said),
        without_user=probe.shows([system], RULE)
        and (not probe.lists_tools or probe.shows([system], CALL.name)),
        user_after_calls=probe.shows([USER, *round, again], AGAIN),
        silence="" if probe.shows([USER, say("assistant", ""), again]) else " ",
        thought=thought,
        thought_with_text=probe.shows([USER, both, *round[1:]], **thinking),
        stray_results=probe.shows([USER, answer, answered, answer], RESULT),
    )


def _learn_calls(probe: Probe, formats: Formats) -> Quirks:
    first, second = (
        replace(call, id=formats.history_id(call, index))
        for index, call in enumerate((CALL, OTHER_CALL))
    )
    parsed = _takes_objects(probe)
    call, other = calling(first, parsed=parsed), calling(second, parsed=parsed)
    start = _call_start(probe, formats, call)
    # DeepSeek R1 opens only the first run of calls in a conversation.
    again = [result(first), say("assistant", ANSWER), say("user", AGAIN), other]
    writes = VALUE in probe.reply(call) and (
        not start or not (text := probe.reply(call, *again)) or start in text.rpartition(AGAIN)[2]
    )
    asked = [USER, call if writes else say("assistant", ANSWER)]
    named = {"name": CALL.name} if not probe.shows([*asked, result(first)], RESULT) else {}
    results = probe.shows([*asked, result(first) | named], RESULT)
    quirks = Quirks(calls=None, results=results, result_needs_name=bool(named))
    if not writes:
        return quirks
    after = [result(first) | named] if results else []
    both = calling(first, second, parsed=parsed)
    beside = [USER, call | {"content": ANSWER}, *after]
    long_id = calling(replace(first, id="call_" + "0" * 24), parsed=parsed)
    return replace(
        quirks,
        calls="object" if parsed else "string",
        long_ids=probe.shows([USER, long_id, *after]),
        parallel=probe.shows([USER, both, *after], VALUE, OTHER_VALUE),
        text_with_calls=probe.shows(beside, ANSWER, VALUE),
        text_with_old_calls=probe.shows([*beside, say("assistant", DONE)], ANSWER, VALUE),
        call_start=start,
    )


def _takes_objects(probe: Probe) -> bool:
    as_object, as_string = (probe.reply(calling(CALL, parsed=parsed)) for parsed in (True, False))
    # A template that expects a string prints an object the way Python does.
    printed = f"': '{VALUE}'}}" in as_object and CALL.arguments in as_string
    return VALUE not in as_string or (VALUE in as_object and not printed)


def _call_start(probe: Probe, formats: Formats, call: Json) -> str | None:
    lead, found, _ = probe.reply(call).partition(CALL.name)
    if not found:
        return None
    openers = formats.tool.openers if isinstance(formats.tool, ToolFormat) else ()
    if present := [opener for opener in openers if opener in lead]:
        return min(present, key=lead.index)
    answer = probe.reply(say("assistant", ANSWER))
    return next(iter(past_shared(ATOM.findall(lead), ATOM.findall(answer))), None)


def _thought_key(probe: Probe, formats: Formats, round: list[Json], thinking: Json) -> str | None:
    answer = say("assistant", ANSWER)
    for key in THOUGHT_KEYS:
        for message, *after in (round, [answer]):
            if THOUGHT in probe.reply(message | {key: THOUGHT}, *after, **thinking):
                return key
    parts = probe.reply(say("assistant", with_thought(THOUGHT, ANSWER)), **thinking)
    return THOUGHT_PART if formats.reasoning and formats.reasoning.open + THOUGHT in parts else None


def with_thought(thought: str, text: str) -> list[Json]:
    return [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
