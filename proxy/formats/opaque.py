"""Tool parsers that other packages register, such as compiled ones.

A parser sees the answer's text, never the thought. It cannot lose output by failing: if it raises,
what it had not yet accounted for becomes content, and so does all that follows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import structlog

from proxy.core.events import CallDelta, CallStart, Event, Span, TextDelta
from proxy.core.items import Call
from proxy.core.request import Tool
from proxy.formats.calls import end_call
from proxy.formats.definition import Format, State
from proxy.formats.ids import new_id
from proxy.formats.pattern import exact
from proxy.formats.reader import Reader, ignore
from proxy.formats.scanner import Plan, Scanner
from proxy.formats.syntax.json import copy_json
from proxy.telemetry.metrics import PARSE_FAILURES

log = structlog.get_logger(__name__)

Piece = TextDelta | CallStart | CallDelta
Tools = Sequence[Tool]


class Parser(Protocol):
    """Reads one reply. It returns content as it was written, and each call as a `CallStart` and
    then its JSON arguments in any number of `CallDelta`. A call's id is the one that the model
    wrote, or empty for the proxy to make one. A call ends where anything else begins."""

    def feed(self, text: str) -> Iterable[Piece]: ...

    def finish(self) -> Iterable[Piece]:
        """Return what is still held. Called once at the end, even if `feed` raised."""


@dataclass(frozen=True, kw_only=True)
class OpaqueFormat(Format):
    """What an entry point in the group `proxy.tool_parsers` names."""

    parser: Callable[[Tools], Parser]
    markers: tuple[str, ...] = ()
    """Its markup, with what opens a call first. Only special tokens within these are decoded."""
    special_tokens: bool = False
    """Decode every special token, for a parser that cannot list its markers."""


class OpaqueScanner(Scanner):
    """Reads thoughts as any scanner does, and hands the answer to a parser. That does not say where
    in the text a call lies, so the text is held until the call ends, and then cut where the next
    piece is found in it."""

    def __init__(
        self, form: OpaqueFormat, plan: Plan, opening: str, tools: Tools, start: State | None
    ) -> None:
        super().__init__(plan, opening, tools, 0, start)
        self._form = form
        self._out: list[Event] = []
        self._held: list[str] = []
        self._call: CallStart | None = None
        self._arguments: list[str] = []
        self._failed = False
        self._parser: Parser | None = None
        try:
            self._parser = form.parser(tools)
        except Exception as error:
            self._fail(error)

    def is_plain(self, text: str) -> bool:
        return False  # Only the parser knows.

    def feed(self, text: str) -> list[Event]:
        self._route(super().feed(text))
        if self._reader.ended:
            self._run(None)
            self._settle(self._claim(), last=True)
        events, self._out = self._out, []
        return events

    def _route(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, TextDelta) and not self._failed:
                self._held.append(event.text)
                self._run(event.text)
            elif isinstance(event, Span) and self._held and not event.events:
                self._held.append(event.raw)  # A wrapper's markup keeps its place in the text.
            else:
                self._out.append(event)

    def _run(self, text: str | None) -> None:
        if self._parser is None:
            return
        try:
            pieces = list(self._parser.finish() if text is None else self._parser.feed(text))
            for piece in [] if self._failed else pieces:
                self._accept(piece)
        except Exception as error:
            self._fail(error)

    def _accept(self, piece: Piece) -> None:
        match piece:
            case TextDelta(""):
                pass
            case TextDelta(str(text)):
                if self._settle_before(text):
                    self._hold(self._claim()[len(text) :])
                    self._out.append(piece)
                else:
                    self._out.append(Span("call", "", (piece,)))
            case CallStart(str(id), str(name)) if name:
                if self._call:
                    self._settle_before(self._form.markers[0] if self._form.markers else "")
                self._call = CallStart(new_id("openai", name, 0, id), name)
                self._out.append(Span("call", "", (self._call,)))
            case CallDelta(str(text)) if self._call:
                self._arguments.append(text)
                self._out.append(Span("call", "", (piece,)))
            case _:
                raise TypeError("neither text nor part of a call")

    def _settle_before(self, following: str) -> bool:
        """Account for the held text up to `following`, and say whether that is in it."""
        held, arguments = self._claim(), "".join(self._arguments)
        start = held.index(arguments) + len(arguments) if arguments in held else 0
        found = held.find(following, max(start, bool(self._call)))
        end = found if found >= 0 else start
        self._settle(held[:end])
        self._hold(held[end:])
        return found >= 0

    def _settle(self, raw: str, last: bool = False) -> None:
        """End the open call, which was written as `raw`. With none open, that is just markup."""
        if call := self._call:
            if not (any(self._arguments) or self._failed or (last and self._reader.cut)):
                self._accept(CallDelta("{}"))
            arguments = "".join(self._arguments)
            # A parser does not say whether the output ended inside its last call. The brackets do.
            next(copy_json(reader := Reader(arguments), ignore, exact()), None)
            cut = self._failed or (last and reader.ran_out)
            end = end_call(Call(call.id, call.name, arguments), cut, raw)
            end.complete &= not self._failed
            self._out.append(Span("call", raw, (end,)))
        elif raw:
            self._out.append(Span("call", raw))
        self._call, self._arguments = None, []

    def _claim(self) -> str:
        text, self._held = "".join(self._held), []
        return text

    def _hold(self, text: str) -> None:
        self._held = [text] if text else []

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            # The exception's message may quote the output, which stays out of logs.
            log.warning("tool parser failed", format=self._form.name, error=type(error).__name__)
            PARSE_FAILURES.labels(self._form.name).inc()
        self._failed = True
        self._settle("")
        if rest := self._claim():
            self._out.append(TextDelta(rest))
