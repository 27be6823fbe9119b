"""Labels a model's output as text, thought, call or markup.

It emits `TextDelta` and `Span` only, and their raw text, joined, is the output exactly. Whitespace
that only separates markup belongs to that markup's span. How the output is cut into chunks changes
neither the labels nor a byte of the arguments, and the work is linear in its length.
"""

import sys
from collections.abc import Sequence
from typing import Literal

from proxy.core.events import CallEnd, Event, Span, TextDelta, ThoughtDelta
from proxy.core.request import Tool
from proxy.formats.calls import MERGED, CallReader
from proxy.formats.definition import ReasoningFormat, State, ToolFormat, Wrapper
from proxy.formats.pattern import exact, pattern
from proxy.formats.reader import Reader, Step, ignore
from proxy.formats.spelling import Spelling
from proxy.formats.syntax.base import escape
from proxy.formats.syntax.json import copy_json
from proxy.formats.syntax.values import Judge

_MOST_SEARCHED = 1024


class Plan:
    """What a scanner looks for, worked out once for all of a model's replies."""

    def __init__(
        self,
        tool: ToolFormat | None,
        reasoning: ReasoningFormat | None,
        wrapper: Wrapper | None,
        with_tools: bool,
        judge: Judge | None = None,
    ) -> None:
        self.tool = tool if with_tools else None
        self.reasoning, self.wrapper, self.judge = reasoning, wrapper, judge
        owner = reasoning or tool
        self.name = owner.name if owner else ""
        """The format under which drift outside calls is counted."""
        self.closers = self.ends = reasoning.closers if reasoning else ()
        """`ends` are all that ends a thought."""
        if reasoning and wrapper:
            self.ends += (wrapper.open, wrapper.between)
        self.marked = tool.openers if tool else ()
        self.triggers = self.tool.triggers if self.tool else ()
        self.thinkers = (*reasoning.openers, *reasoning.garbled) if reasoning else ()
        self.opener = exact(*self.thinkers).search
        self.framing = framing = (*wrapper.templates, *wrapper.garbled) if wrapper else ()
        framed = ["{newline}" + x[1:] for x in framing if x.startswith("\n")]
        # A template writes its own line breaks before a call, so they are not the text's.
        framed += ["{breaks}" + x for x in self.triggers if x]
        self.stop = exact(*self.triggers, *framing, *framed)
        """What may interrupt the answer."""
        self.begins = exact(*self.triggers, *self.thinkers, *framing).search
        """Whether markup can begin with a character."""
        forms = (self.tool, *self.tool.variants) if self.tool else ()
        self.unled = any(x.marked and not (x.section[0] or x.block[0] or x.lead) for x in forms)
        """A call may begin with no trigger, such as with its tool's name."""


class Scanner:
    def __init__(
        self,
        plan: Plan,
        opening: str,
        tools: Sequence[Tool],
        calls_before: int,
        start: State | None = None,
    ) -> None:
        """`start` overrules what `opening` says of the thought."""
        self._plan = plan
        self._reader = reader = Reader()
        self.spelling = Spelling(reader, plan.ends)
        self._events: list[Event] = []
        self._calls = self._rehearsal = None
        if plan.tool:
            self._calls = CallReader(
                reader, self._events, plan.tool, tools, calls_before, plan.judge
            )
            self._rehearsal = CallReader(reader, None, plan.tool, tools, calls_before, None)
        state = (start or plan.reasoning.state(opening)) if plan.reasoning else "closed"
        self.thinking = state == "open"
        """Whether the output so far ends inside a thought."""
        self._may_think = state != "closed"
        self._answered = self._has_thought = False
        self._unclosed = False
        """It is known that nothing in the rest of the output ends a thought."""
        self._plain = False
        """Nothing in the rest of the output can be markup."""
        self._steps = self._scan(opening.rstrip(), start == "closed")

    @property
    def in_arguments(self) -> bool:
        """Whether the output so far ends inside a call's arguments, where every token is data."""
        return self._reader.in_arguments

    @property
    def in_head(self) -> bool:
        """Whether the output so far ends between a call's opener and its arguments."""
        return self._calls is not None and self._calls.in_head

    def is_thoughtless(self, text: str) -> bool:
        """Whether it is known that no thought is open anywhere in `text`."""
        held = None if self.thinking else self._reader.unclaimed(_MOST_SEARCHED)
        return held is not None and not self._plan.opener(held + text)

    def is_plain(self, text: str) -> bool:
        """Whether `text` is known to pass through and leave the scanner's state as it is."""
        return self._plain or self._reader.passes(text)

    def feed(self, text: str) -> list[Event]:
        if self._plain:
            return [TextDelta(text)] if text else []
        if not self._reader.add(text):
            next(self._steps, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def finish(self, cut: bool) -> list[Event]:
        """Release what is held. `cut` says that the model was stopped before it had finished."""
        self._reader.ended, self._reader.cut = True, cut
        self._reader.drift.excused |= cut
        return self.feed("")

    def rehearse(self, output: str) -> list[Event]:
        """Read a whole output that is no model's new reply, and so count none of its faults."""
        self._reader.drift.excused = True
        return self.feed(output) + self.finish(cut=False)

    def _scan(self, opening: str, closed: bool) -> Step[None]:
        reader, plan, reasoning = self._reader, self._plan, self._plan.reasoning
        after: Literal["thought", "call"] | None = None
        """Whose markup came last, unless text has come since."""
        if reasoning and self.thinking:
            fresh = opening.endswith(reasoning.openers)
            if fresh and (yield from reader.take(pattern(*reasoning.openers))):
                reader.drift.count(plan.name, "repeated_opener")
            yield from self._thought(fresh)
        elif reasoning and reasoning.skips and self._may_think:
            self._may_think = not (yield from reader.take(pattern(*reasoning.closers)))
            self._span("thought")
        if reasoning and (reader.offset or closed or opening.endswith(reasoning.closers)):
            after = "thought"
        breaks = ""
        """Those that went with a call, and that are due if the text goes on without its own."""
        while True:
            start = reader.offset
            more = yield from reader.skip_space()
            space = reader.since(start)
            suspect = more and (plan.unled or plan.begins(more))
            if suspect and (owner := (yield from self._markup(after is not None or not start))):
                if owner == "call" and self._answered and not after:
                    breaks = "\n" * space.count("\n")
                after = owner
                continue
            if breaks and more and "\n" not in space:
                self._events.append(Span("call", "", (TextDelta(breaks),)))
            breaks = ""
            if after and not (more and self._answered):
                # Line breaks part the answer from the markup; its indentation is its own.
                if more and space != " ":
                    reader.seek(start + space.rfind("\n") + 1)
                self._span(after)
            if not more:
                return self._text()
            after, self._answered = None, True
            if not (self._calls or plan.wrapper):
                self._plain = True
                return self._text(reader.step(sys.maxsize))
            if suspect:
                yield from self._false_start()
            yield from reader.until(plan.stop, self._text)

    def _markup(self, at_boundary: bool) -> Step[Literal["thought", "call"] | None]:
        """Read the calls, thought or wrapper that start here, and say whose they are."""
        reader, plan = self._reader, self._plan
        reasoning, wrapper = plan.reasoning, plan.wrapper
        header = self._calls and wrapper and (yield from reader.look(exact(*wrapper.garbled)))
        if self._calls and not header and (yield from self._calls.read()):
            self._may_think, self._has_thought = True, False
            return "call"
        blocks = bool(wrapper and wrapper.between)
        may_think = at_boundary and (blocks or (self._may_think and not self._answered))
        start = reader.offset
        if reasoning and may_think and (found := (yield from reader.take(exact(*plan.thinkers)))):
            # Right after a thought, an opener that nothing closes is the answer's first word.
            inside, doubtful = reader.offset, self._has_thought and not blocks
            closer = exact(*reasoning.closers)
            if not doubtful or (yield from self.spelling.until(closer, ignore)) or reader.cut:
                reader.seek(inside)
                self._count_garbled(found[0], reasoning.openers)
                yield from self._thought(fresh=True)
                return "thought"
            reader.seek(start)
        if wrapper and (found := (yield from reader.take(exact(*plan.framing)))):
            # In the middle of text it is a mention, unless the end or more markup follows.
            follower = pattern(*plan.framing, *plan.marked, *plan.thinkers, "{end}")
            if at_boundary or (yield from reader.look(follower)) or reader.ends_in(follower):
                self._may_think = False
                self._count_garbled(found[0], wrapper.templates)
                self._span("thought")
                return "thought"
            reader.seek(start)
        if wrapper and at_boundary and reader.cut:
            # A header of several tokens was cut short. A lone `<` may as well be text.
            torn = reader.ends_in(exact(*plan.framing, *plan.thinkers))
            if torn and reader.offset > start + 1:
                self._span("thought")
                return "thought"
            reader.seek(start)
        return None

    def _count_garbled(self, markup: str, proper: tuple[str, ...]) -> None:
        if not exact(*proper).match(markup):
            self._reader.drift.count(self._plan.name, "garbled_header")

    def _false_start(self) -> Step[None]:
        """Pass on the first character of something that turned out to be text."""
        reader, plan = self._reader, self._plan
        yield from reader.skip_space()
        if plan.tool and (yield from reader.look(exact(*plan.marked))):
            reader.drift.count_failure(plan.tool.name)
        elif "{" in plan.triggers and (yield from reader.look(exact('{ "{word}" :'))):
            # What is nested in ordinary JSON is no call, however much it looks like one.
            return (yield from copy_json(reader, self._text, exact(*plan.marked)))
        reader.step()
        self._text()

    def _thought(self, fresh: bool) -> Step[None]:
        reader, plan, until = self._reader, self._plan, self.spelling.until
        self.thinking = self._has_thought = True
        if fresh:
            yield from reader.skip_space()
        self._span("thought")
        closers = (*plan.closers, *("{newline}" + x for x in plan.closers))
        ends = (*closers, *plan.ends)
        quoted = tuple(f"`{closer}`" for closer in plan.closers)
        while (yield from until(exact(*quoted, *ends, *plan.triggers), self._think)):
            if (yield from reader.take(exact(*closers))):
                break
            if (yield from reader.look(exact(*ends))):
                reader.drift.count(plan.name, "unclosed_thought")
                break
            start, explored = reader.offset, reader.explored
            if (yield from reader.take(exact(*quoted))):
                # In backticks a closer is a mention, if another one comes to end the thought.
                if not (yield from until(exact(*quoted, *ends), ignore)):
                    reader.seek(start + 1)
                self._think(reader.since(start))
                continue
            if not (self._calls and (yield from self._calls.begin())):
                self._think(reader.step())
                continue
            reader.seek(start)
            if not self._unclosed and (yield from self._to_end_of_thought(ends)):
                self._think(reader.since(start))
                continue
            # The call is real, and ended the thought. But if the model was cut off, it may have
            # been thinking still, so the text around its calls is not shown as the answer.
            reader.seek(start)
            reader.explored, self._unclosed = explored, True
            if not reader.cut:
                reader.drift.count(plan.name, "unclosed_thought")
                break
            yield from self._calls.read()
        self._span("thought")
        self.thinking = False

    def _to_end_of_thought(self, ends: tuple[str, ...]) -> Step[bool]:
        """Move to where the thought ends, if it does. A closer in a call's arguments is data."""
        reader, calls, until = self._reader, self._rehearsal, self.spelling.until
        while calls and (yield from until(exact(*ends, *self._plan.triggers), ignore)):
            start = reader.offset
            if (yield from reader.look(exact(*ends))):
                return True
            if start < reader.explored or not (yield from calls.read()):
                reader.step()
            elif not calls.run[-1].complete or any(self._overruns(x, ends) for x in calls.run):
                reader.explored = reader.offset
                reader.seek(start)
                return (yield from until(exact(*ends), ignore))
        return False

    def _overruns(self, end: CallEnd, ends: tuple[str, ...]) -> bool:
        """Whether a draft that was left open took in the end of the thought and a real call."""
        text = end.call.arguments
        closed = exact(*ends).search(text)
        return bool(closed and exact(*map(escape, self._plan.marked)).search(text, closed.end()))

    def _text(self, _: str = "") -> None:
        text, events = self._reader.claim(), self._events
        if events and type(last := events[-1]) is TextDelta and len(last.text) < MERGED:
            last.text += text
        elif text:
            events.append(TextDelta(text))

    def _think(self, text: str) -> None:
        self._events.append(Span("thought", self._reader.claim(), (ThoughtDelta(text),)))

    def _span(self, owner: Literal["thought", "call"]) -> None:
        if raw := self._reader.claim():
            self._events.append(Span(owner, raw))
