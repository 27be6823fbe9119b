"""Finds a model's formats from what its chat template renders.

The strongest evidence decides: a probe that a format reads back, then markers, then the model's
name. If the template writes what no known format reads, one is derived from it.
Where the evidence is even or absent, no format is chosen, and the reason says so.
"""

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Generic, TypeAlias, TypeVar

from proxy.core.errors import ConfigError
from proxy.core.events import CallEnd, Span, TextDelta
from proxy.core.request import Json, Tool
from proxy.formats import (
    Formats,
    OpaqueFormat,
    ReasoningFormat,
    Registry,
    ToolFormat,
    from_response_template,
)
from proxy.formats.derive import derive_reasoning, derive_tool, past
from proxy.formats.pattern import TAG
from proxy.formats.probes import PROBE_ANSWER, PROBE_CALL, PROBE_THOUGHT, PROBE_TOOL, PROBE_VALUE

F = TypeVar("F", covariant=True)
T = TypeVar("T")
Score: TypeAlias = tuple[float, ...]
"""Greater is better, and empty is no match."""

_SLOT = re.compile(r"\{\w+\}")
_WORD = re.compile(r"<[^<>\s]+>?|\w+")
_FRAME = re.compile(r"<(?![^<>]*(?:tool|call|function|action))[^<>\s]+>", re.IGNORECASE)
"""A tag that says nothing of calls."""
_SHIPPED = frozenset({"response_template", "hf"})
_MOST = 0.75
_DERIVED = "no known format fits, so one was made from what the chat template writes"


@dataclass(frozen=True, slots=True)
class Evidence:
    called: Callable[..., Sequence[str]]
    """The ways in which the template writes a turn of calls, as the model's output."""
    thoughts: Sequence[str]
    """Replies that the template wrote for `PROBE_THOUGHT`."""
    prompt: str
    """A prompt with tools on offer and thinking on."""
    source: str
    lists_tools: bool
    names: Sequence[str]
    response_template: Json | None = None
    answer: str = ""
    """A reply that is only `PROBE_ANSWER`. Like `thoughts`, it starts after the user's text."""
    headers: tuple[str, str] = ("", "")
    """What a prompt has after the user's text: by default, and with thinking on."""
    ends: Collection[str] = ()
    """The tokens that end a turn."""

    def suggests(self, format: ToolFormat | ReasoningFormat) -> bool:
        return any(map(format.suits, self.names))


@dataclass(frozen=True, slots=True)
class Detection(Generic[F]):
    format: F | None
    reason: str
    doubtful: bool = False
    """The model seems to have a format, and it was not found."""


def detect(
    evidence: Evidence, registry: Registry, tool_name: str, reasoning_name: str
) -> tuple[Detection[ToolFormat | OpaqueFormat], Detection[ReasoningFormat]]:
    """Each name is a format's, "passthrough", "response_template" or "auto"."""
    shipped, note = Formats(None, None), ""
    demanded = not _SHIPPED.isdisjoint((tool_name, reasoning_name))
    if demanded and not evidence.response_template:
        raise ConfigError("the model's tokenizer_config.json has no response_template")
    if evidence.response_template:
        try:
            shipped = from_response_template(evidence.response_template)
        except ConfigError as error:
            if demanded:
                raise
            note = f" (its response_template is not used: {error})"

    def choose(
        name: str, named: Callable[[str], T | None], own: T | None, find: Callable[[], Detection[T]]
    ) -> Detection[T]:
        if name != "auto" and name not in _SHIPPED:
            return Detection(named(name), "set in the configuration")
        if own is not None or name in _SHIPPED:
            return Detection(own, "the model ships a response_template")
        found = find()
        return replace(found, reason=found.reason + note)

    tool = choose(tool_name, registry.tool, shipped.tool, lambda: _tool(evidence, registry))
    reasoning = choose(
        reasoning_name,
        registry.reasoning,
        shipped.reasoning,
        lambda: _reasoning(evidence, registry, tool.format.name if tool.format else ""),
    )
    if (format := reasoning.format) and format.state(header := evidence.headers[0]) == "undecided":
        skips = format.skips or past(evidence.answer, header).startswith(format.closers)
        reasoning = replace(reasoning, format=replace(format, skips=skips))
    return tool, reasoning


def _tool(evidence: Evidence, registry: Registry) -> Detection[ToolFormat | OpaqueFormat]:
    known = [format for format in registry.tools if isinstance(format, ToolFormat)]
    called = cache(evidence.called)
    text = evidence.prompt + evidence.source

    def read(format: ToolFormat) -> list[str]:
        call = replace(PROBE_CALL, id=Formats(format, None).history_id(PROBE_CALL, 0))
        return [output for output in called(call) if _reads(format, output)]

    def read_back(format: ToolFormat) -> Score:
        # A format without markers also finds its JSON among another's markers.
        return max(((format.marked, *format.likeness(x)) for x in read(format)), default=())

    def taught(format: ToolFormat) -> Score:
        # Phi-4 mini's instructions show its marker, but its history has bare JSON.
        shown = format.marked and any(opener in evidence.prompt for opener in format.openers)
        return marked(format) if shown and not any(f.marked and read(f) for f in known) else ()

    def opens(format: ToolFormat) -> Score:
        return (1,) * any(opener in text for opener in format.openers)

    def marked(format: ToolFormat) -> Score:
        # A template's instructions have placeholders where the exact literals have none.
        words = set(_WORD.findall(_SLOT.sub(" ", " ".join(format.templates))))
        share = sum(word in text for word in words) / max(len(words), 1)
        return (share, *format.likeness(text)) if share >= _MOST and opens(format) else ()

    tests: dict[str, Callable[[ToolFormat], Score]] = {}
    if any(read(format) for format in known if not format.marked):
        tests["the chat template asks for its markers"] = taught
    tests["it reads back a call that the chat template wrote"] = read_back
    # If the template writes calls that no format reads, a look-alike would misread the model too.
    if not called(PROBE_CALL):
        tests["its markers are in the chat template"] = marked
        tests["its opening marker is in the chat template"] = opens
        tests["the model's name suggests it"] = lambda format: (1,) * evidence.suggests(format)
    for reason, test in tests.items():
        scores = [test(format) for format in known]
        best = [f for f, score in zip(known, scores, strict=True) if score and score == max(scores)]
        best = list(filter(evidence.suggests, best)) or best
        if best:
            return Detection(best[0], reason) if len(best) == 1 else _tie(best, "tool_format")
    # Some templates print a missing text, which is no part of their markup.
    for output in (output for output in called(PROBE_CALL) if "None" not in output):
        derived = derive_tool(output, called, evidence.answer, evidence.ends)
        if derived and _proves(derived, called):
            return Detection(derived, _DERIVED)
    if called(PROBE_CALL) or evidence.lists_tools:
        return Detection(None, "no known format fits the chat template; set `tool_format`", True)
    return Detection(None, "the chat template has no tools")


def _reads(format: ToolFormat, output: str) -> bool:
    # Readers forgive missing markup, and find bare JSON inside markup that they do not know.
    if format.marked:
        forms = (form for form in (format, *format.variants) if form.marked)
        firsts = (TAG.search(form.write([PROBE_CALL])) for form in forms)
        if all(first and first[0] not in output for first in firsts):
            return False
    elif not _FRAME.sub("", output).lstrip().startswith(("{", "[", *format.openers)):
        return False
    read = _calls(format, output, PROBE_TOOL)
    return read in ([(PROBE_CALL.name, {"zkey": x})] for x in (PROBE_VALUE, int(PROBE_VALUE)))


def _proves(format: ToolFormat, called: Callable[..., Sequence[str]]) -> bool:
    """Whether a format reads values of every kind, as the template writes them and as it does."""
    arguments = {"zkey": PROBE_VALUE, "ztext": "a b", "zcount": 2, "zlist": ["a", {"b": 1}]}
    kinds = zip(arguments, ("string", "string", "integer", "array"), strict=True)
    tool = replace(PROBE_TOOL, parameters={"properties": {key: {"type": x} for key, x in kinds}})
    call = replace(PROBE_CALL, arguments=json.dumps(arguments))
    return all(
        any(_calls(format, output, tool) == [(call.name, arguments)] for output in outputs)
        for outputs in (called(call), [format.write([call])])
    )


def _calls(format: ToolFormat, output: str, tool: Tool) -> list[tuple[str, Json]]:
    events = Formats(format, None).scanner("", [tool]).rehearse(output)
    spans = [event for event in events if isinstance(event, Span)]
    ends = [event for span in spans for event in span.events if isinstance(event, CallEnd)]
    return [(end.call.name, json.loads(end.call.arguments)) for end in ends if end.complete]


def _reasoning(evidence: Evidence, registry: Registry, tool: str) -> Detection[ReasoningFormat]:
    known, text = registry.reasonings, evidence.prompt + evidence.source
    tests: dict[str, Callable[[ReasoningFormat], bool]] = {
        "it reads back a thought that the chat template wrote": lambda format: any(
            _encloses(format, reply) for reply in evidence.thoughts
        ),
        "its markers are in the chat template": lambda format: (
            format.open.strip() in text and format.close.strip() in text
        ),
        # A closer such as Harmony's `<|end|>` ends whole turns in other families.
        "one of its markers is in the chat template": lambda format: (
            format.open.strip() in text or ("think" in format.close and format.close in text)
        ),
        "the model's name suggests it": evidence.suggests,
    }
    replies = "".join(evidence.thoughts)
    # QwQ has Qwen's calls, and like R1 it opens the thought in the prompt and never writes it back.
    like_r1 = (
        tool == "qwen" and PROBE_THOUGHT not in replies and evidence.prompt.endswith("<think>\n")
    )
    hints: Iterable[Callable[[ReasoningFormat], bool]] = (
        evidence.suggests,
        lambda format: not format.wrapper or format.wrapper.open.strip() in replies,
        lambda format: bool(format.telltale and format.telltale in evidence.source),
        lambda format: tool in format.tools or (like_r1 and format.name == "deepseek_r1"),
    )
    for reason, test in tests.items():
        if not (found := [format for format in known if test(format)]):
            continue
        for hint in hints:
            found = [format for format in found if hint(format)] or found
        # Formats with the same markers read alike, so any of them will do.
        if len({(format.open.strip(), format.close.strip()) for format in found}) > 1:
            return _tie(found, "reasoning_format")
        return Detection(found[0], reason)
    if derived := _derived_reasoning(evidence):
        return Detection(derived, _DERIVED)
    if PROBE_THOUGHT in replies:
        return Detection(
            None, "no known format fits the chat template; set `reasoning_format`", True
        )
    return Detection(None, "the chat template has no reasoning")


def _derived_reasoning(evidence: Evidence) -> ReasoningFormat | None:
    header, reply = evidence.headers[1], next(iter(evidence.thoughts), "")
    if not (format := derive_reasoning(header, reply, evidence.answer, evidence.ends)):
        return None
    output = "".join(past(reply, header).partition(PROBE_ANSWER)[:2])
    events = Formats(None, format).scanner(header, ()).rehearse(output)
    text = "".join(event.text for event in events if isinstance(event, TextDelta))
    return format if text.strip() == PROBE_ANSWER else None


def _encloses(format: ReasoningFormat, reply: str) -> bool:
    before, found, after = reply.partition(PROBE_THOUGHT)
    opened = before.rstrip().endswith(format.openers)
    return bool(found) and opened and after.lstrip().startswith(format.closers)


def _tie(formats: Sequence[ToolFormat | ReasoningFormat], key: str) -> Detection[T]:
    names = ", ".join(format.name for format in formats)
    return Detection(None, f"these fit equally well: {names}; set `{key}`", doubtful=True)
