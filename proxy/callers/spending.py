"""The tokens that one round has used. Hanging up before its end does not make it free."""

from proxy.core.events import Event, Finish, Started, Usage
from proxy.core.request import Request
from proxy.core.stream import Stream, Transform

_CHARACTERS_PER_TOKEN = 4


class Spending(Transform):
    def __init__(self, request: Request, stream: Stream) -> None:
        self._request = request
        self._round = stream.steering
        self._told: Usage | None = None
        self._prompt = self._events = 0
        stream.pipe(self)

    def feed(self, events: list[Event]) -> list[Event]:
        self._events += len(events)
        if type(first := events[0]) is Started:
            self._prompt = first.prompt_tokens
        if type(last := events[-1]) is Finish:
            self._told = last.usage
        return events

    def usage(self) -> Usage:
        """A chat upstream counts only at the end, if at all. Short of that it is an estimate."""
        if self._told and (self._told.prompt or self._told.completion):
            return self._told
        if self._round:
            return Usage(self._round.prompt_tokens, self._round.tokens)
        return Usage(self._prompt or _estimate(self._request), self._events)


def _estimate(request: Request) -> int:
    texts = [request.raw or "", *(getattr(item, "text", "") for item in request.items)]
    return sum(map(len, texts)) // _CHARACTERS_PER_TOKEN
