"""The shape of a whole reply as a tag: a thought, then calls, text or a constrained answer.

Every literal comes from the format definitions that the scanner reads with.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

from proxy.core.request import Json
from proxy.formats import Formats, ToolFormat, Wrapper
from proxy.grammar import tags
from proxy.grammar.tags import Piece
from proxy.grammar.wanted import Start

_SLOTS = {"index": "[0-9]{1,4}", "id": "[A-Za-z0-9]{9}", "word": "[a-z]{1,16}"}
_SLOT = re.compile(r"\{(index|id|word)\}")
_LINES = tags.regex(r"\n{0,2}")
_INDENT = tags.regex(r"\n {0,4}")


class ReplyShape:
    def __init__(self, formats: Formats, start: Start, prefilled: bool) -> None:
        self._reasoning = formats.reasoning
        self._wrapper = formats.wrapper or Wrapper("", "")
        self._start = start
        self._prefilled = prefilled

    def whole(self, body: Piece) -> Json:
        """`body`, after the thought that the model is in or may begin."""
        reasoning, between = self._reasoning, self._wrapper.between
        if reasoning is None or self._start in ("closed", "gated"):
            waited = self._start == "gated" and reasoning is not None
            return tags.sequence(tags.optional(between) or (_LINES if waited else ""), body)
        words = tags.text([*reasoning.closers, self._wrapper.open.strip()])
        thought = tags.sequence(words, tags.either(reasoning.closers), between or _LINES)
        if self._start == "open":
            return tags.sequence(thought, body)
        # GLM starts a new line first. Were that left to `body`, it would never think.
        opener = tags.sequence("" if between else _LINES, tags.either(reasoning.openers))
        if reasoning.skips:
            thought = tags.either([tags.sequence(opener, thought), reasoning.close])
            return tags.sequence(tags.optional(thought), body)
        return tags.sequence(tags.optional(opener, thought), body)

    def answer(self, content: Piece) -> Piece:
        return tags.sequence(tags.optional(self._opening()), content, self._closing())

    def calls(
        self,
        tool: ToolFormat,
        arguments: Mapping[str, Piece],
        most: int | None,
        opened: bool = False,
    ) -> Piece:
        """One run of calls, or the rest of an `opened` one. `arguments` has each tool's by name."""
        # Where each call is a message, its closer is a stop token, which a grammar cannot spell.
        closer = tool.tail + tool.block[1] if self._wrapper.between else ""
        one = []
        for name, piece in arguments.items():
            before = tags.either(_slotted(form.frame(name, None)[0]) for form in _heads(tool))
            one.append(tags.sequence(before, piece, tool.frame(name)[1].removesuffix(closer)))
        separator: Piece = closer + tool.separator
        line: Piece = ""
        if tool.listed and tool.envelope:  # Cohere puts each call of the list on its own line.
            separator = tags.either([separator, tags.sequence(tool.separator.strip(), _INDENT)])
            line = tags.optional(_INDENT)
        run = tags.separated(tags.either(one), separator, 1, most)
        return tags.either(
            tags.sequence(
                "" if opened else form.opening, line, run, line, tags.optional(closer), form.closing
            )
            for form in _spellings(tool)
        )

    def only(self, calls: Piece) -> Piece:
        """Calls with no text, which a small model would go on writing for ever."""
        wrapper = self._wrapper
        if wrapper.between:
            ended = tags.sequence(wrapper.close, wrapper.between) if self._prefilled else ""
            return tags.sequence(ended, calls)
        lead = tags.optional(wrapper.open), tags.optional(wrapper.close), _LINES
        return tags.sequence(*lead, calls, self._closing())

    def after_calls(self, excludes: list[str], calls: Piece, parallel: bool) -> Piece:
        """What the model is free to add to its calls. Where a call is a message, it ends there."""
        return "" if self._wrapper.between else self.free(excludes, calls if parallel else "", True)

    def free(self, excludes: list[str], calls: Piece = "", parallel: bool = False) -> Piece:
        """Any text without `excludes`, and perhaps calls."""
        wrapper = self._wrapper
        if wrapper.between:
            words = tags.text([*excludes, wrapper.close, wrapper.between])
            block = tags.sequence("" if self._prefilled else self._opening(), words)
            ended = tags.sequence(block, self._closing())
            said = tags.sequence(block, wrapper.close, wrapper.between)
            before = said if self._prefilled else tags.optional(said)
            return tags.either([ended, tags.sequence(before, calls)]) if calls else ended
        words = tags.text(excludes)
        if calls and parallel:
            return tags.sequence(words, tags.repeat(tags.sequence(calls, words)))
        return tags.sequence(words, calls and tags.optional(calls, self._closing()))

    def _opening(self) -> Piece:
        return self._either(self._wrapper.open)

    def _closing(self) -> Piece:
        return tags.optional(self._either(self._wrapper.close))

    def _either(self, usual: str) -> Piece:
        """A wrapper does not say which of its other spellings open and which close."""
        spellings = filter(None, (usual, *self._wrapper.others))
        return usual and tags.either(map(_slotted, spellings))


def call_starts(tool: ToolFormat, names: list[str]) -> list[str]:
    """The text that would begin a call."""
    # A plain word is an opener only before its bracket.
    starts = [x + "[" if x.isalnum() and tool.listed else x for x in tool.openers]
    if not tool.marked:
        before, _, after = tool.frame("{name}", None)[0].partition("{name}")
        lead = "" if tool.envelope else tool.opening
        starts += [lead + before + name + (after or tool.syntax.starts[0])[0] for name in names]
    return starts


def _spellings(tool: ToolFormat) -> list[ToolFormat]:
    """A model whose calls need no marker may still write one, as Llama does."""
    if tool.marked:
        return [tool]
    framed = [x for x in tool.variants if x.frame("f") == tool.frame("f")]
    return [tool, *(replace(tool, section=variant.section) for variant in framed)]


def _heads(tool: ToolFormat) -> list[ToolFormat]:
    """Some of a family's models write an id beside the name, as Mistral Small 3.2 does."""
    alike = (x for x in tool.variants if x.section == tool.section)
    return [tool, *(x for x in alike if "{name}" in x.head and "{id}" in x.head)]


def _slotted(template: str) -> Piece:
    parts = enumerate(_SLOT.split(template))
    return tags.sequence(*(tags.regex(_SLOTS[part]) if at % 2 else part for at, part in parts))
