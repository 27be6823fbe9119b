"""Tells a client that asks the ids of each round's prompt, and of the output that was kept."""

from collections.abc import Awaitable, Sequence

from proxy.core.errors import ProxyError
from proxy.core.events import Event, Finish, Ids, Started
from proxy.core.request import Request
from proxy.core.steering import Steering
from proxy.core.stream import Next, Stream, Transform


def token_ids(request: Request, call_next: Next) -> Awaitable[Stream]:
    return _with_ids(request, call_next) if request.token_ids else call_next(request)


async def _with_ids(request: Request, call_next: Next) -> Stream:
    stream = await call_next(request)
    if stream.steering is None or request.prompt is None:
        stream.warnings.append("with a chat upstream, token ids are not returned")
        return stream
    if request.sampling.stop:  # A match may be found some tokens late.
        stream.steering.provisional = True
    later = request.round.index > 0
    return stream.pipe(_Teller(stream.steering, request.prompt.ids, later, stream.warnings))


class _Teller(Transform):
    def __init__(
        self, round: Steering, prompt: Sequence[int], later: bool, warnings: list[str]
    ) -> None:
        self._round, self._later, self._warnings = round, later, warnings
        self._prompt: list[int] | None = list(prompt)
        """Until it has been told."""
        self._told: list[int] = []

    def feed(self, events: list[Event]) -> list[Event]:
        output: list[int] | None = []
        if type(last := events[-1]) is Finish:
            output = self._rest(last.usage.completion)
        elif self._later:
            return events
        # While nothing but `Started` has gone out, the round may still start over.
        elif type(last) is not Started and not self._round.provisional:
            output = list((self._round.ids or ())[len(self._told) :])
            self._told += output
        prompt, self._prompt = self._prompt, None
        return [Ids(prompt, output, self._later), *events]

    def _rest(self, count: int) -> list[int] | None:
        """`count` is the usage's, which is 0 for a request that only has its prompt read."""
        ids, told = self._round.ids, self._told
        if told and (ids is None or list(ids[: len(told)]) != told):
            raise ProxyError("The token ids sent so far cannot be completed.", code="ids_lost")
        if ids is None:
            self._warnings.append("the output's token ids are left out: the worker withheld some")
            return None
        return list(ids[len(told) : count])
