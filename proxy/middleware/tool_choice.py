"""The tool-choice filter: the model sees only the tools that it may call, and the client gets only
the calls that it allowed. An excluded call is not lost: it stays text, as the model wrote it.
"""

from collections.abc import Awaitable
from dataclasses import replace

from proxy import (
    CallDelta,
    CallEnd,
    CallStart,
    Event,
    Finish,
    Next,
    Request,
    Stream,
    TextDelta,
    ToolChoice,
    Transform,
)
from proxy.telemetry import tracing


def filter_tool_choice(request: Request, call_next: Next) -> Awaitable[Stream]:
    choice = request.tool_choice
    if choice.mode != "none" and choice.names is None and choice.parallel and not choice.barred:
        return call_next(request)
    return _filtered(request, call_next)


async def _filtered(request: Request, call_next: Next) -> Stream:
    choice, narrow = request.tool_choice, request.round.narrow
    shows = replace(choice, barred=frozenset()).allows if choice.barred else choice.allows
    tools = tuple(tool for tool in request.tools if shows(tool.name) or not narrow)
    if all(tool.deferred for tool in tools):
        # A template says how to write a call only if it has a tool to list.
        tools = tuple(replace(tool, deferred=False) for tool in tools)
    return (await call_next(replace(request, tools=tools))).pipe(_Filter(choice))


class _Filter(Transform):
    def __init__(self, choice: ToolChoice) -> None:
        self._choice = choice
        self._called = False
        self._excluded = False

    def feed(self, events: list[Event]) -> list[Event]:
        out: list[Event] = []
        for event in events:
            match event:
                case CallStart(name=name):
                    surplus = self._called and not self._choice.parallel
                    self._excluded = surplus or not self._choice.allows(name)
                    if self._excluded:
                        continue
                    self._called = True
                case CallDelta() if self._excluded:
                    continue
                case CallEnd(call=call, source=source) if self._excluded:
                    tracing.note("excluded tool call", tool=call.name[:128])
                    event = TextDelta(source)
                case Finish(reason="tool_calls") if not self._called:
                    event = replace(event, reason="stop")
            out.append(event)
        return out
