"""Tool names for an upstream that allows only OpenAI's: MCP's may have dots, and be longer.

A stand-in depends on its name alone, so that a conversation reads the same at every turn.
"""

import re
from dataclasses import replace
from hashlib import sha256

from proxy.core.events import CallEnd, CallStart, Event, Span
from proxy.core.items import Call
from proxy.core.request import Request

_ALLOWED = re.compile(r"[A-Za-z0-9_-]{1,64}")
_OTHER = re.compile(r"[^A-Za-z0-9_-]")


def allowed(name: str) -> str:
    if _ALLOWED.fullmatch(name):
        return name
    return f"{_OTHER.sub('_', name[:55])}_{sha256(name.encode()).hexdigest()[:8]}"


class Originals:
    """Gives the calls of a reply their own names back."""

    def __init__(self, request: Request) -> None:
        names = {tool.name for tool in request.tools}
        names |= {item.name for item in request.items if type(item) is Call}
        self._names = {sent: name for name in names if (sent := allowed(name)) != name}

    def __call__(self, events: list[Event]) -> list[Event]:
        return [self._restore(event) for event in events] if self._names else events

    def _restore(self, event: Event) -> Event:
        match event:
            case Span("call", raw, inner):
                for each in inner:
                    if type(each) is CallStart and each.name in self._names:
                        raw = raw.replace(each.name, self._names[each.name], 1)
                return Span("call", raw, tuple(map(self._restore, inner)))
            case CallStart(id, sent) if name := self._names.get(sent):
                return CallStart(id, name)
            case CallEnd(call) if name := self._names.get(call.name):
                source = event.source.replace(call.name, name, 1)
                return replace(event, call=replace(call, name=name), source=source)
        return event
