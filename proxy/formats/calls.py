"""Reading calls.

Nothing is emitted until a call's name is known and what follows it fits. Up to then the reader can
go back, and the markup is just text. From then on the call streams, and always gets its `CallEnd`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from proxy.core.events import CallDelta, CallEnd, CallStart, Event, Span, TextDelta
from proxy.core.items import Call
from proxy.core.request import Tool
from proxy.formats.arguments import Arguments
from proxy.formats.definition import Envelope, ToolFormat
from proxy.formats.fence import Fence
from proxy.formats.ids import new_id
from proxy.formats.pattern import exact, pattern
from proxy.formats.reader import Reader, Sink, Step, ignore
from proxy.formats.shape import Shape
from proxy.formats.syntax import PythonSyntax, Syntax
from proxy.formats.syntax.base import load_object, unquote
from proxy.formats.syntax.json import copy_json
from proxy.formats.syntax.values import Judge

_MEMBER = '"{word}" :'
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_IDLE_KEYS = ("id", "call_id", "tool_call_id", "type", "index")
_MOST_MEMBERS = 8
_MOST_WASTE = 16_384
"""Characters that fences may read in vain. Each could read all the output that follows it."""
MERGED = 256
"""Deltas from one chunk are joined up to this length."""


def end_call(call: Call, cut: bool, source: str = "") -> CallEnd:
    """A call is whole if its arguments are a JSON object. `cut`: the output ended inside them."""
    whole = load_object(call.arguments) is not None
    return CallEnd(call, whole, source, "cut" if cut else "malformed")


@dataclass(slots=True)
class Head:
    """The start of something that is surely a call."""

    name: str
    rest: Syntax | str
    """The syntax of the arguments that come next, or the arguments if they are already read."""
    id: str = ""


class CallReader:
    """Reads the calls of one reply into `events`. With None for that, it only rehearses."""

    def __init__(
        self,
        reader: Reader,
        events: list[Event] | None,
        family: ToolFormat,
        tools: Sequence[Tool],
        calls_before: int,
        judge: Judge | None,
    ) -> None:
        self._reader, self._note = reader, reader.drift.note
        self._events = events
        self._family = family
        self._leads = pattern(*family.sure_leads)
        self._tools = {tool.name: tool for tool in tools}
        self._calls_before = calls_before
        self._judge = judge
        self._ids: set[str] = set()
        self._source: list[str] = []
        self._arguments: list[str] = []
        self._waste = 0
        self._searched = 0
        """How far `_later_head` has looked."""
        self.run: list[CallEnd] = []
        """The calls that the last `read` found."""
        self.in_head = False
        """Markup has opened a call, whose arguments have not begun."""

    def begin(self) -> Step[tuple[ToolFormat, Head] | None]:
        """Consume the start of a call in any spelling, or nothing."""
        reader = self._reader
        start = furthest = reader.offset
        for form in (self._family, *self._family.variants):
            reader.drift.noted.clear()
            section = yield from reader.take(exact(form.section[0]))
            self._note("missing_opener", form.section[0].strip() and not section)
            wrapped = (yield from self._open_block(form)) or section
            listed = (form.listed or form.envelope) and (yield from reader.take(pattern("[")))
            if form.section[0] or form.block[0]:
                opened, sure = bool(wrapped or form.lead), form.marked and bool(wrapped)
            else:
                opened, sure = bool(listed or form.envelope or form.marked), form.marked
            if opened and sure:
                self.in_head = bool(wrapped or (yield from reader.look(self._leads)))
            head = (yield from self._head(form, sure)) if opened else None
            self.in_head = False
            if head:
                self._note("missing_opener", form.listed and not listed)
                self._note("other_spelling", form.drifted or (listed and sure and not form.listed))
                return form, head
            furthest = max(furthest, reader.offset)
            reader.seek(start)
        reader.explored = max(reader.explored, furthest)
        return None

    def read(self) -> Step[bool]:
        """Consume a run of calls, or nothing."""
        if not (begun := (yield from self.begin()) or (yield from self._begin_later())):
            return False
        form, head = begun
        reader, drift, self.run = self._reader, self._reader.drift, []
        while (inside := (yield from self._call(form, head))) is not None:
            start, noted = reader.offset, drift.noted.copy()
            yield from reader.take(pattern(*form.separators))
            gap = reader.since(start).strip()
            self._note("wrong_separator", form.marked and gap != form.separator.strip())
            if gap and (yield from reader.look(pattern("{end}"))):
                break
            # One call's slip says nothing of how the next is spelled.
            family, at = self._family, reader.offset
            alike = (form.section, form.listed) == (family.section, family.listed)
            if form.drifted and alike and (following := (yield from self._next(family, inside))):
                form = family
            else:
                reader.seek(at)
                following = yield from self._next(form, inside)
            if not following:
                reader.seek(start)
                drift.noted = noted
                if not (following := (yield from self._later_head(form))):
                    break
            head = following
        self._note("missing_closer", inside is not None and form.closing.strip())
        if self._events is not None and any(end.complete for end in self.run):
            drift.count(self._family.name, *drift.noted)
        return True

    def _next(self, form: ToolFormat, inside: bool) -> Step[Head | None]:
        may_follow = (yield from self._open_block(form)) or inside or form.lead
        return (yield from self._head(form, form.marked)) if may_follow else None

    def _begin_later(self) -> Step[tuple[ToolFormat, Head] | None]:
        reader, form, start = self._reader, self._family, self._reader.offset
        opened = form.marked and (yield from reader.take(exact(form.opening)))
        if opened and (head := (yield from self._later_head(form))):
            return form, head
        reader.seek(start)
        return None

    def _later_head(self, form: ToolFormat) -> Step[Head | None]:
        """Where calls share one opener, find the next past text that is none, which stays text."""
        reader, start, seam = self._reader, self._reader.offset, exact(form.seam)
        if form.block[0] or form.lead or not form.closing or start < self._searched:
            return None
        yield from reader.until(exact(form.seam, form.section[1], *form.openers), ignore)
        found, self._searched = (yield from reader.look(seam)), reader.offset
        if found and found["name"] in self._tools:
            reader.step()
            skipped = reader.offset
            yield from reader.take(pattern(form.separator))
            if head := (yield from self._head(form, form.marked)):
                self._as_text(skipped)
                return head
        reader.seek(start)
        return None

    def _as_text(self, end: int) -> None:
        """Pass on what is unclaimed up to an offset."""
        if self._events is not None:
            reader, here = self._reader, self._reader.offset
            reader.seek(end)
            self._events.append(TextDelta(reader.claim()))
            reader.seek(here)
            reader.drift.count_failure(self._family.name)

    def _open_block(self, form: ToolFormat) -> Step[bool]:
        found = yield from self._reader.take(pattern(form.block[0]))
        self._note("missing_opener", form.block[0].strip() and not found)
        return bool(found)

    def _head(self, form: ToolFormat, sure: bool) -> Step[Head | None]:
        """Read up to the arguments. Unless markup made it `sure`, the tool must be declared."""
        reader = self._reader
        found = yield from reader.take(pattern(form.head))
        if form.head and not found:
            return None
        if form.envelope:
            return (yield from self._envelope(form, form.envelope, sure))
        slots = found.groupdict() if found else {}
        if not (name := slots.get("name", "").strip()):
            self._note("missing_name")
            return (yield from self._nameless(form, slots.get("id", "")))
        declared = name in self._tools
        if not (sure or declared):
            return None
        head = Head(name, form.syntax, slots.get("id", ""))
        closers = form.bounds.closers or (form.openers if declared else ())
        if (yield from reader.look(pattern(*closers))):
            head.rest = "{}"
        elif not (yield from reader.look(pattern(*form.syntax.starts))):
            # It is still a call if the output ends here, unless it may have ended inside the name.
            named = form.marked and (declared or not form.head.rstrip().endswith("{name}"))
            finished = sure and (yield from reader.look(pattern("{end}"))) and not reader.cut
            # What one spelling takes for a name may be part of the usual one's markup.
            torn = reader.cut and (declared or form is self._family)
            expected = pattern(*form.syntax.starts, *closers)
            if not (named and (finished or torn) and reader.ends_in(expected)):
                return None
            head.rest = "{}" if finished else ""
        self._note("missing_arguments", head.rest == "{}" and form.syntax.write({}))
        return head

    def _nameless(self, form: ToolFormat, id: str) -> Step[Head | None]:
        """Kimi may write any id. Unless it is a tool's name, the keys must fit exactly one tool."""
        if id in self._tools and (yield from self._reader.look(pattern("{"))):
            return Head(id, form.syntax)
        text = yield from self._held(form, form.syntax)
        if (arguments := load_object(text or "")) is None:
            return None
        names = [x.name for x in self._tools.values() if Shape(x.parameters).keys() >= {*arguments}]
        return Head(names[0], text or "") if len(names) == 1 else None

    def _envelope(self, form: ToolFormat, keys: Envelope, sure: bool) -> Step[Head | None]:
        reader = self._reader
        if not (yield from reader.take(pattern("{"))):
            return None
        if sure:  # Qwen2.5's prompt shows doubled braces, and the model copies them.
            self._note("extra_brace", (yield from reader.take(pattern("{"))))
        name = arguments = None
        extra = False
        for _ in range(_MOST_MEMBERS):
            if not (member := (yield from reader.take(pattern(_MEMBER)))):
                break
            key = member["word"]
            if key == keys.arguments or key in _ARGUMENT_KEYS:
                syntax = PythonSyntax(keywords=False) if "'" in member[0] else form.syntax
                self._note("other_syntax", syntax != form.syntax)
                self._note("other_key", key != keys.arguments)
                self._note("arguments_first", not name)
                if name and (yield from reader.look(pattern("{"))):
                    return Head(name, syntax)
                if (arguments := (yield from self._held(form, syntax))) is None:
                    return Head(name, "") if name and reader.ends_in(pattern("null")) else None
            elif key == "function" and (yield from reader.take(pattern("{"))):
                self._note("other_key")  # The shape of a call in OpenAI's API.
                continue
            elif key in (keys.name, "name", "function"):
                self._note("other_key", key != keys.name)
                found = yield from reader.take(pattern('"{text}"'))
                name = unquote(f'"{found["text"]}"') if found else None
                if not name or not (sure or name in self._tools):
                    return None
            elif (sure or key in _IDLE_KEYS) and (yield from self._skip_value(form)):
                extra |= key not in _IDLE_KEYS
                self._note("extra_key", extra)
            else:
                return None
            yield from reader.take(pattern(","))
        if not name:
            return None
        if arguments is not None:
            return Head(name, arguments)
        if (yield from reader.look(pattern("}"))):
            # Unmarked, a lone name is more likely a mention than a call that lacks its arguments.
            self._note("missing_arguments")
            mention = not sure and self._shape(name).requires_keys()
            return None if mention or extra else Head(name, "{}")
        return Head(name, "") if reader.ends_in(pattern(_MEMBER)) else None

    def _held(self, form: ToolFormat, syntax: Syntax) -> Step[str | None]:
        """Arguments that cannot stream: they are null, in a JSON string, or ahead of the name."""
        reader = self._reader
        if (yield from reader.take(pattern("null", "None", "[ ]"))):
            self._note("missing_arguments")
            return "{}"
        char = yield from reader.skip_space()
        if char not in ("{", '"') or reader.offset < reader.explored:
            return None
        parts: list[str] = []
        if char == "{":
            yield from syntax.read(reader, parts.append, Shape(None), form.bounds)
            return "".join(parts)
        self._note("arguments_in_string")
        yield from copy_json(reader, parts.append, exact())
        return "{}" if (text := "".join(parts)) == '""' else unquote(text)

    def _call(self, form: ToolFormat, head: Head) -> Step[bool | None]:
        """Emit one call with its closers. Say whether its block is open; None if the run ended."""
        reader = self._reader
        index = self._calls_before + len(self._ids)
        id = new_id(self._family.ids, head.name, index, "" if head.id in self._ids else head.id)
        self._ids.add(id)
        self._source, self._arguments = [], []
        tool = self._tools.get(head.name)
        schema = (tool.parameters if tool else None) or {}
        arguments = Arguments(schema, self._judge, reader.drift, self._write)
        if isinstance(head.rest, str):
            self._emit(CallStart(id, head.name))
            arguments.write(head.rest)
        else:
            yield from reader.skip_space()
            self._emit(CallStart(id, head.name))
            yield from self._read_arguments(form, head.rest, Shape(schema), arguments.write)
        arguments.close()
        end = end_call(Call(id, head.name, "".join(self._arguments)), reader.ran_out)
        if form.envelope:
            yield from self._skip_members(form, self._shape(head.name).keys())
        # The tail's own brace, or those that a model adds when it loses count.
        tail = form.tail.lstrip("}")
        due = bool(form.envelope) + len(form.tail) - len(tail)
        while (yield from reader.take(pattern("}"))):
            due -= 1
        self._note("missing_closer" if due > 0 else "extra_brace", due)
        # Where each call is a message, its tail is a stop token, which may never show.
        yield from self._close(tail, needed=not (form.wrapper and form.wrapper.between))
        bracket = bool(form.listed or form.envelope) and (yield from self._close("]", ", ]"))
        inside = not (yield from self._close(form.block[1], needed=True))
        ended = yield from self._close(form.section[1], needed=bracket and form.listed)
        self._note("missing_closer", ended and form.listed and not bracket)
        if not end.complete and self._events is not None:
            reader.drift.count_failure(self._family.name)
        self.run.append(end)
        self._emit(end)
        end.source = "".join(self._source)
        # After a malformed call, a bracket may be one of its own.
        return None if ended or (bracket and end.complete) else inside

    def _read_arguments(
        self, form: ToolFormat, syntax: Syntax, shape: Shape, write: Sink
    ) -> Step[None]:
        def read(reader: Reader, write: Sink) -> Step[None]:
            return syntax.read(reader, write, shape, form.bounds)

        reader = self._reader
        fence = Fence(reader, form, self._tools, read, self._source)
        reader.in_arguments, reader.fence = True, fence if self._waste < _MOST_WASTE else None
        yield from read(reader, write)
        reader.in_arguments, reader.fence = False, None
        if fence.held:
            self._waste += fence.tried
            yield from reader.take(exact(")"))

    def _skip_members(self, form: ToolFormat, parameters: set[str]) -> Step[None]:
        """Pass over the envelope's last members. A misplaced argument is left to show as text."""
        reader, start = self._reader, self._reader.offset
        while member := (yield from reader.take(pattern(", " + _MEMBER))):
            misplaced = member["word"] in parameters and member["word"] not in _IDLE_KEYS
            if misplaced or not (yield from self._skip_value(form)):
                break
            self._note("extra_key", member["word"] not in _IDLE_KEYS)
            start = reader.offset
        reader.seek(start)

    def _skip_value(self, form: ToolFormat) -> Step[bool]:
        """Pass over a value of the envelope that is no part of the call."""
        reader = self._reader
        if (yield from reader.skip_space()) not in ('"', "{", "["):
            return bool((yield from reader.take(pattern("{word}.{word}", "{word}", "'{text}'"))))
        if reader.offset < reader.explored:
            return False
        yield from copy_json(reader, ignore, exact(*form.bounds.markers))
        follower = pattern(",", "}")
        if (yield from reader.look(follower)) or (reader.cut and reader.ends_in(follower)):
            return True
        reader.explored = reader.offset
        return False

    def _close(self, *templates: str, needed: bool = False) -> Step[bool]:
        """Take a closer. The model may have left it out, or been cut off in it."""
        reader, closer = self._reader, pattern(*templates)
        found = yield from reader.take(closer)
        self._note("missing_closer", needed and templates[0].strip() and not found)
        return bool(found) or (reader.cut and reader.ends_in(closer))

    def _shape(self, name: str) -> Shape:
        return Shape(tool.parameters if (tool := self._tools.get(name)) else None)

    def _emit(self, event: Event) -> None:
        if self._events is not None:
            self._source.append(raw := self._reader.claim())
            self._events.append(Span("call", raw, (event,)))

    def _write(self, text: str) -> None:
        if not text:
            return
        self._arguments.append(text)
        if self._events:
            match self._events[-1]:
                case Span(events=[CallDelta() as delta]) as last if len(delta.text) < MERGED:
                    self._source.append(raw := self._reader.claim())
                    last.raw += raw
                    delta.text += text
                    return
        self._emit(CallDelta(text))
