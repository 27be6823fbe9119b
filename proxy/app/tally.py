"""Counts a reply's tokens while it is written, for a client that asks."""

from collections.abc import Awaitable

from proxy.core.events import Event, Finish, Started, Tally, Usage
from proxy.core.request import Request
from proxy.core.steering import Steering
from proxy.core.stream import Next, Stream, Transform


def tally(request: Request, call_next: Next) -> Awaitable[Stream]:
    return _tallied(request, call_next) if request.tally else call_next(request)


async def _tallied(request: Request, call_next: Next) -> Stream:
    stream = await call_next(request)
    if stream.steering is None:
        stream.warnings.append("with a chat upstream, usage is known only at the end")
        return stream
    return stream.pipe(_Counter(stream.steering))


class _Counter(Transform):
    def __init__(self, round: Steering) -> None:
        self._round = round
        self._told = Usage()

    def feed(self, events: list[Event]) -> list[Event]:
        told = self._told
        if type(last := events[-1]) is Finish:
            now = last.usage
        else:
            prompt = next((e.prompt_tokens for e in events if type(e) is Started), told.prompt)
            now = Usage(prompt, self._round.tokens, told.cached, self._round.reasoning_tokens)
        self._told = now
        more = Usage(
            now.prompt - told.prompt,
            now.completion - told.completion,
            now.cached - told.cached,
            now.reasoning - told.reasoning,
        )
        return [Tally(more), *events]
