"""Tool parsers that other packages register, such as compiled ones.

A parser sees the answer's text, never the thought. It cannot lose output by failing: if it raises,
what it had not yet accounted for becomes content, and so does all that follows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import structlog

from proxy.core.events import CallDelta, CallEnd, CallStart, Event, Span, TextDelta
from proxy.core.items import Call
from proxy.core.request import Tool
from proxy.formats.definition import Format
from proxy.formats.ids import new_id
from proxy.formats.scanner import Scanner
from proxy.formats.syntax.base import load_object
from proxy.telemetry.metrics import PARSE_FAILURES

log = structlog.get_logger(__name__)

Piece = TextDelta | CallStart | CallDelta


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

    parser: Callable[[Sequence[Tool]], Parser]
    markers: tuple[str, ...] = ()
    """Its markup. Special tokens that are part of these are decoded, and the others hidden."""
    special_tokens: bool = False
    """Decode every special token, for a parser that cannot list its markers."""


@dataclass(slots=True)
class _Open:
    start: CallStart
    arguments: list[str] = field(default_factory=list)
    source: list[str] = field(default_factory=list)


class OpaqueScanner:
    def __init__(self, form: OpaqueFormat, thoughts: Scanner, tools: Sequence[Tool]) -> None:
        self._name = form.name
        self._thoughts = thoughts
        self._events: list[Event] = []
        self._held: list[str] = []
        """Text that the parser was fed and has not accounted for."""
        self._call: _Open | None = None
        self._failed = False
        self._parser: Parser | None = None
        try:
            self._parser = form.parser(tools)
        except Exception as error:
            self._fail(error)

    @property
    def thinking(self) -> bool:
        return self._thoughts.thinking

    def feed(self, text: str) -> list[Event]:
        self._route(self._thoughts.feed(text))
        events, self._events = self._events, []
        return events

    def finish(self, cut: bool) -> list[Event]:
        self._route(self._thoughts.finish(cut))
        self._run(None)
        self._end_call(self._claim() if self._call else "")
        if rest := self._claim():
            self._events.append(Span("call", rest))
        return self._events

    def _route(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, TextDelta) and not self._failed:
                self._held.append(event.text)
                self._run(event.text)
            else:
                self._events.append(event)

    def _run(self, text: str | None) -> None:
        if self._parser is None:
            return
        try:
            pieces = list(self._parser.finish() if text is None else self._parser.feed(text))
            if not self._failed:
                self._accept(pieces)
        except Exception as error:
            self._fail(error)

    def _accept(self, pieces: list[Piece]) -> None:
        """Emit the pieces, sharing out the held text among them."""
        if not pieces:
            return
        held, pos = self._claim(), 0
        try:
            for piece in pieces:
                if isinstance(piece, TextDelta):
                    if piece.text:
                        at = held.index(piece.text, pos)
                        self._end_call(held[pos:at])
                        self._events.append(piece)
                        pos = at + len(piece.text)
                elif isinstance(piece, CallStart):
                    self._end_call("")
                    start = CallStart(new_id("openai", piece.name, 0, piece.id), piece.name)
                    self._call = _Open(start)
                    self._events.append(Span("call", "", (start,)))
                elif isinstance(piece, CallDelta) and self._call:
                    # Arguments that are not in the text as such leave it to the call's end.
                    end = pos + len(piece.text) if held.startswith(piece.text, pos) else pos
                    self._call.arguments.append(piece.text)
                    self._call.source.append(held[pos:end])
                    self._events.append(Span("call", held[pos:end], (piece,)))
                    pos = end
                else:
                    raise TypeError("neither text nor part of a call")
        finally:
            self._held.append(held[pos:])

    def _claim(self) -> str:
        text = "".join(self._held)
        self._held.clear()
        return text

    def _end_call(self, raw: str) -> None:
        if call := self._call:
            arguments = "".join(call.arguments)
            whole = Call(call.start.id, call.start.name, arguments)
            end = CallEnd(whole, load_object(arguments) is not None, "".join(call.source) + raw)
            self._events.append(Span("call", raw, (end,)))
        elif raw:
            self._events.append(Span("call", raw))
        self._call = None

    def _fail(self, error: Exception) -> None:
        if not self._failed:
            # The exception's message may quote the output, which stays out of logs.
            log.warning("tool parser failed", format=self._name, error=type(error).__name__)
            PARSE_FAILURES.labels(self._name).inc()
        self._failed = True
        self._end_call("")
        if rest := self._claim():
            self._events.append(TextDelta(rest))
