"""A model family as data. One definition drives reading, writing, the grammar and detection.

Markup is given exactly as the model writes it, newlines included, with slots such as `{name}`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Literal, TypeAlias

from proxy.core.items import Call
from proxy.formats.ids import IdRule, history_id
from proxy.formats.pattern import TAG, fill, literals
from proxy.formats.syntax import Bounds, JsonSyntax, PythonSyntax, Syntax
from proxy.formats.syntax.base import escape, load_object

State: TypeAlias = Literal["open", "closed", "undecided"]
Pair: TypeAlias = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    aliases: tuple[str, ...] = ()
    models: str | None = None
    """A regex for the names of the models that use it."""
    used_by: str = ""
    """The same, for people."""

    def suits(self, model: str) -> bool:
        return bool(self.models and re.search(self.models, model, re.IGNORECASE))


@dataclass(frozen=True)
class Wrapper:
    """Markup that is neither thought nor call."""

    open: str
    """Before the answer."""
    close: str
    between: str = ""
    """Between two blocks, for families whose thoughts, answers and calls repeat in any order."""
    others: tuple[str, ...] = ()
    garbled: tuple[str, ...] = ()
    """Templates that are read, but that no grammar allows."""

    @property
    def templates(self) -> tuple[str, ...]:
        return (self.open, self.close, self.between, *self.others)


@dataclass(frozen=True)
class Envelope:
    """The keys of an object that holds the tool's name beside its arguments."""

    name: str = "name"
    arguments: str = "arguments"
    index: str | None = None
    """A first key, under which the model numbers its calls."""


@dataclass(frozen=True, kw_only=True)
class ToolFormat(Format):
    """Calls are written `section( block(head ARGUMENTS tail) separator block(...) ... )`."""

    syntax: Syntax = field(default_factory=JsonSyntax)
    section: Pair = ("", "")
    block: Pair = ("", "")
    head: str = ""
    tail: str = ""
    separator: str = ""
    envelope: Envelope | None = None
    """It goes between `head` and `tail`."""
    listed: bool = False
    """Square brackets go around the calls, inside the section."""
    marked: bool = True
    """False if nothing but a declared tool's name tells a call from ordinary text."""
    wrapped: bool = False
    """True for a spelling that counts only inside its section or block, since text may show it."""
    drifted: bool = False
    """True for a spelling that no model of the family is meant to write."""
    first_index: int = 0
    ids: IdRule = "openai"
    wrapper: Wrapper | None = None
    variants: tuple[ToolFormat, ...] = ()
    """Other spellings, which are read but never written."""

    @property
    def opening(self) -> str:
        return self.section[0] + "[" * self.listed

    @property
    def closing(self) -> str:
        return "]" * self.listed + self.section[1]

    def frame(self, name: str, index: int | None = 0, id: str = "") -> Pair:
        """The text before and after one call's arguments. With no index, its slots stay."""
        head, tail = self.head, self.tail
        if keys := self.envelope:
            numbered = f'"{keys.index}": "{{index}}", ' if keys.index else ""
            head += f'{{{numbered}"{keys.name}": "{{name}}", "{keys.arguments}": '
            if isinstance(self.syntax, PythonSyntax):
                head = head.replace('"', "'")
            tail, name = "}" + tail, escape(name)
        slots = {"name": name, "any": ""}
        if index is not None:
            slots["index"] = str(index + self.first_index)
            slots["id"] = history_id(self.ids, name, index, id)
        return self.block[0] + fill(head, **slots), tail + self.block[1]

    def write(self, calls: Sequence[Call], calls_before: int = 0) -> str:
        """Calls as the model would write them. Arguments that are not JSON stay as they are."""
        parts = []
        for index, call in enumerate(calls, calls_before if self.ids == "kimi" else 0):
            before, after = self.frame(call.name, index, call.id)
            arguments = load_object(call.arguments.strip() or "{}")
            try:
                body = call.arguments if arguments is None else self.syntax.write(arguments)
            except RecursionError:
                body = call.arguments
            parts.append(before + body + after)
        return self.opening + self.separator.join(parts) + self.closing if parts else ""

    @cached_property
    def lead(self) -> str:
        """The marker that `head` starts with, if any. It opens a call whose wrapping is missing."""
        alone = not (self.section[0] or self.block[0] or self.head.startswith(" "))
        is_marker = alone or self.head.startswith(("<", "[", "]"))
        return literals(self.head)[0].strip() if is_marker and not self.wrapped else ""

    @cached_property
    def sure_leads(self) -> tuple[str, ...]:
        """The leads of all spellings, but for one such as `<|channel|>` that starts text too."""
        framing = self.wrapper.templates if self.wrapper else ()
        leads = dict.fromkeys(form.lead for form in (self, *self.variants) if form.lead)
        return tuple(lead for lead in leads if not any(x.startswith(lead) for x in framing))

    @cached_property
    def separators(self) -> tuple[str, ...]:
        """What models put after a call: its separator, punctuation, or a tag of it once more."""
        tags = TAG.findall(self.tail + "".join(self.block))
        return (self.separator, ",", ";", *(x for x in tags if not self.block[0].startswith(x)))

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Every literal that can start a marked call, in any spelling."""
        section = self.opening if self.section[0].isalpha() else self.section[0]
        own = (section, self.block[0], self.lead) if self.marked else ()
        found = [*own, *(opener for variant in self.variants for opener in variant.openers)]
        return tuple(dict.fromkeys(literals(x)[0].strip() for x in found if x.strip()))

    @cached_property
    def triggers(self) -> tuple[str, ...]:
        """Where in running text a call is looked for."""
        bare = [form for form in (self, *self.variants) if not form.marked]
        starts = [x for form in bare for x in (form.section[0], "[", "{" * bool(form.envelope))]
        return (*self.openers, *dict.fromkeys(starts))

    @cached_property
    def seam(self) -> str:
        """The last of one call's markup, and the first of the next one's, past its name."""
        before, after = self.frame("{name}", None)
        if self.envelope:
            before = re.sub(r"""(?<=\{name\}["']).*""", "", before)
        elif isinstance(self.syntax, PythonSyntax):
            before, after = before + "(", after or ")"
        before = re.sub(r"""\{(?=["'])""", "{ ", before)
        return f"{self.block[1].strip() or self.tail.strip() or after} {self.separator} {before}"

    @cached_property
    def bounds(self) -> Bounds:
        closers = tuple(x for x in (self.tail, self.block[1], self.section[1]) if x.strip())
        closed = ["".join(closers[a:b]) for a, b in combinations(range(len(closers) + 1), 2)]
        again = f"{self.block[0]} {self.head} {self.syntax.starts[0]}"
        endings = [text + after for text in closed for after in ("{end}", again)]
        markers = tuple(x for x in (*closers, *self.openers) if x.strip("{}[] \n"))
        return Bounds(closers, again, ("{end}", *endings), markers)

    @property
    def templates(self) -> tuple[str, ...]:
        """All the markup of the spelling that is written."""
        framing = (self.opening, *self.frame("{name}", None), self.closing)
        return (*framing, *self.syntax.templates)

    def likeness(self, text: str) -> tuple[float, int]:
        """The share of this format's exact literals that are in `text`, and their length.

        Reading forgives drift, so several formats may read the same text; this ranks them.
        """
        wanted = {x for template in self.templates for x in literals(template) if x.strip()}
        found = [x for x in wanted if x in text]
        return len(found) / len(wanted), sum(map(len, found))


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat(Format):
    open: str = "<think>"
    close: str = "</think>"
    variants: tuple[Pair, ...] = ()
    """Other spellings of the two markers."""
    garbled: tuple[str, ...] = ()
    """Templates of the opener that are read, but that no grammar allows."""
    wrapper: Wrapper | None = None
    skips: bool = False
    """A reply without a thought starts with the closer alone."""
    telltale: str | None = None
    """Text in a chat template that tells this family from others with the same markers."""
    tools: tuple[str, ...] = ()
    """The tool formats that it usually comes with."""

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(pair[0].strip() for pair in ((self.open, self.close), *self.variants))

    @cached_property
    def closers(self) -> tuple[str, ...]:
        return tuple(pair[1].strip() for pair in ((self.open, self.close), *self.variants))

    def state(self, opening: str) -> State:
        """Where a reply that the prompt began with `opening` stands."""
        last = 0
        state: State = "undecided"
        for marker, meaning in self._meanings:
            if (at := opening.rfind(marker)) >= last:
                last, state = at, meaning
        return state

    @cached_property
    def _meanings(self) -> list[tuple[str, State]]:
        ends = (*self.closers, self.wrapper.open) if self.wrapper else self.closers
        return [(x, "open" if x in self.openers else "closed") for x in (*self.openers, *ends)]
