"""An upstream's own tool calls as spans, one call after another.

Upstreams may interleave the parts of several calls, and events may not. So one call streams, and
later ones wait until its arguments are whole. A span's raw text is a plain rendering of the call,
which shows when no middleware claims it.
"""

import secrets
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from proxy.backends.chat.body import is_json
from proxy.backends.chat.wire import CallPart, Function
from proxy.core.errors import WorkerFailed
from proxy.core.events import CallDelta, CallStart, Event, Span
from proxy.core.items import Call
from proxy.formats.calls import end_call

_CLOSE = "}\n</tool_call>"


@dataclass(slots=True)
class _Draft:
    id: str | None
    name: str = ""
    parts: list[str] = field(default_factory=list)
    sent: int = 0
    """How many of `parts` have gone out."""
    start: CallStart | None = None
    ended: bool = False

    @property
    def whole(self) -> bool:
        return (
            bool(self.parts)
            and self.parts[-1].rstrip()[-1:] in "}"
            and is_json("".join(self.parts))
        )

    @property
    def opening(self) -> str:
        return f'<tool_call>\n{{"name": {msgspec.json.encode(self.name).decode()}, "arguments": '


class CallAssembler:
    def __init__(self, used_ids: Iterable[str]) -> None:
        self.pending: deque[_Draft] = deque()
        self._used_ids = set(used_ids)
        self._known: dict[int | str | None, _Draft] = {}
        """The latest call under each index and id, and under None the latest of all."""

    def feed(self, part: CallPart) -> list[Event]:
        function = part.function or Function()
        draft = self._draft(part, function)
        text = function.arguments
        if isinstance(text, dict):
            text = msgspec.json.encode(text).decode()
        if draft.ended:
            if text and text.strip():
                raise WorkerFailed("The worker added to a tool call whose arguments were whole.")
            return []
        # Some upstreams repeat the name in every part, and some send it in pieces.
        if function.name and function.name != draft.name and draft.start is None:
            draft.name += function.name
        if text:
            draft.parts.append(text)
        events: list[Event] = []
        while len(self.pending) > 1 and self._close_whole(events):
            pass
        if (current := self.pending[0]).name and current.parts:
            self._send(current, events)
        return events

    def close_whole(self) -> list[Event]:
        """End the calls that need no more, to make way for text."""
        events: list[Event] = []
        while self.pending and self._close_whole(events):
            pass
        return events

    def finish(self, cut: bool) -> list[Event]:
        events: list[Event] = []
        while self.pending:
            draft = self.pending[0]
            if not draft.name and not cut and draft.parts:
                raise WorkerFailed("The worker sent a tool call without a name.")
            if not draft.name:
                self.pending.popleft()
                continue
            if not cut and not "".join(draft.parts).strip():
                draft.parts.append("{}")
            self._close(events, cut)
        return events

    def _draft(self, part: CallPart, function: Function) -> _Draft:
        draft = self._known.get(part.index if part.index is not None else part.id or None)
        # Ollama has given every call index 0, with or without an id, and Gemini gives no index.
        if draft is not None and function.name and draft.name:
            other_id = bool(part.id and draft.id and part.id != draft.id)
            if other_id or (function.arguments not in (None, "") and draft.whole):
                draft = None
        if draft is None:
            draft = _Draft(part.id)
            self.pending.append(draft)
        draft.id = draft.id or part.id
        self._known |= dict.fromkeys((None, part.index, part.id), draft)
        return draft

    def _close_whole(self, events: list[Event]) -> bool:
        if whole := bool(self.pending[0].name) and self.pending[0].whole:
            self._close(events)
        return whole

    def _send(self, draft: _Draft, events: list[Event]) -> CallStart:
        if draft.start is None:
            fresh = draft.id if draft.id not in self._used_ids else None
            draft.start = CallStart(fresh or f"call_{secrets.token_hex(12)}", draft.name)
            self._used_ids.add(draft.start.id)
            events.append(Span("call", draft.opening, (draft.start,)))
        if text := "".join(draft.parts[draft.sent :]):
            events.append(Span("call", text, (CallDelta(text),)))
        draft.sent = len(draft.parts)
        return draft.start

    def _close(self, events: list[Event], cut: bool = False) -> None:
        draft = self.pending.popleft()
        draft.ended = True
        call = Call(self._send(draft, events).id, draft.name, "".join(draft.parts))
        end = end_call(call, cut)
        closing = "" if end.ending == "cut" else _CLOSE
        end.source = draft.opening + call.arguments + closing
        events.append(Span("call", closing, (end,)))
