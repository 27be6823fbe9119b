"""Holding finished output to what was promised, since a worker may not have.

A reply that was cut off, by its length or by the client's stop string, breaks no promise.
"""

from collections.abc import Iterable

import msgspec

from proxy.core.errors import WorkerFailed
from proxy.core.events import CallEnd, Event, Finish, Span, TextDelta
from proxy.core.request import Constraint, Json
from proxy.core.stream import Transform
from proxy.formats import Scanner
from proxy.grammar.wanted import Wanted
from proxy.schema.validation import TRUNCATED, unusable, violation
from proxy.telemetry import tracing
from proxy.telemetry.metrics import VALIDATION_FAILURES

_MAX_CHARS = 8 * 1024 * 1024


class Violation(WorkerFailed):
    code = "constraint_violated"


def promises(wanted: Wanted) -> bool:
    return _whole_reply(wanted) or any(callee.strict for callee in wanted.callees)


def _whole_reply(wanted: Wanted) -> bool:
    answer = wanted.answer
    checked = answer and answer.strict and answer.kind in ("json_schema", "json_object", "choice")
    return bool(wanted.forced or checked)


def _schema(answer: Constraint) -> Json:
    """A pattern is matched by the validator too, which bounds its backtracking."""
    if answer.kind == "regex":
        return {"type": "string", "pattern": f"^\\s*(?:{answer.value})$"}
    return answer.value if answer.kind == "json_schema" else {}


class Check(Transform):
    """It changes nothing, and raises `Violation`."""

    def __init__(self, wanted: Wanted, model: str, scanners: Iterable[Scanner]) -> None:
        """`scanners` read the markup that a disabled middleware leaves in the content."""
        self._wanted = wanted
        self._model = model
        self._scanners = scanners
        self._room = _MAX_CHARS if wanted.forced or wanted.answer else -1
        self._unbound = False
        self._text: list[str] = []
        self._called = False
        self._unfinished = ""

    def unbind(self, covers_thought: bool) -> None:
        """No grammar binds the rest of the output, so all that one stood for must be checked.
        Where that cannot be done, as when the constraint covers a thought that is not seen here, it
        raises `Violation` and changes nothing."""
        answer = self._wanted.answer
        if answer and (
            covers_thought
            or answer.kind in ("grammar", "structural_tag")
            or unusable(_schema(answer))
        ):
            raise Violation(f"{answer.param} can be enforced only by a grammar.")
        self._wanted, self._unbound = self._wanted.stricter(), True

    def feed(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is TextDelta:
                if self._room >= 0:
                    self._room -= len(event.text)
                    self._text.append(event.text)
            elif type(event) is CallEnd:
                self._call(event)
            elif (
                type(event) is Finish and event.reason in ("stop", "tool_calls") and not event.stop
            ):
                self._reply()
        return events

    def _call(self, end: CallEnd) -> None:
        self._called = True
        name = end.call.name
        callee = next((callee for callee in self._wanted.callees if callee.name == name), None)
        if callee is None and self._unbound and self._wanted.forced:
            self._fail("forced_call", "The model made no call", "the tool is not on offer")
        if callee is None or not (callee.strict or (self._unbound and self._wanted.forced)):
            return
        if end.ending == "cut":
            self._unfinished = name  # Only the finish tells whether it was cut off.
        elif why := violation(callee.schema, end.call.arguments, formats=True):
            self._fail("strict_call", f"The model's call to {name!r} breaks its schema", why)

    def _reply(self) -> None:
        if self._unfinished:
            what = f"The model's call to {self._unfinished!r} breaks its schema"
            self._fail("strict_call", what, TRUNCATED)
        if self._called or self._room < 0 or not (self._unbound or _whole_reply(self._wanted)):
            return
        text = "".join(self._text)
        if not (self._wanted.forced or self._fault(text)):
            return
        for scanner in self._scanners:
            events = scanner.rehearse(text)
            if any(type(event) is Span and event.owner == "call" for event in events):
                return
            text = "".join(event.text for event in events if type(event) is TextDelta)
        if self._wanted.forced:
            self._fail("forced_call", "The model made no call", "the tool choice requires one")
        if why := self._fault(text):
            self._fail("answer", "The model's answer breaks its constraint", why)

    def _fault(self, text: str) -> str | None:
        answer = self._wanted.answer
        assert answer
        if answer.kind == "regex":
            fits = not violation(_schema(answer), msgspec.json.encode(text).decode())
            return None if fits else "it does not match the pattern"
        if answer.kind != "choice":
            return violation(answer.value, text, formats=True)
        chosen = text.strip() in map(str.strip, answer.value)
        return None if chosen else "it is none of the choices"

    def _fail(self, kind: str, what: str, why: str) -> None:
        VALIDATION_FAILURES.labels(self._model, kind).inc()
        tracing.note("constraint violated", kind=kind)
        raise Violation(f"{what}: {why}.")
