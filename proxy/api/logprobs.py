"""Logprobs in OpenAI's shape, and the bound on those that a reply keeps until its end.

They are written as JSON at once, since as objects they take twenty times the memory. A `Raw` here
holds several members of a list, with commas between them.
"""

from collections.abc import Iterable

from msgspec import Raw

from proxy.api.operation import encode
from proxy.core.aside import HEAVY
from proxy.core.errors import InvalidRequest
from proxy.core.events import Event, Logprob, Logprobs
from proxy.core.request import Json
from proxy.core.stream import Transform

_HEAVY = 200_000


def scored(token: Logprob) -> tuple[str, float]:
    """A token's text and logprob. JSON has no infinity, so OpenAI has a stand-in for it."""
    return token.token.decode(errors="replace"), max(token.logprob, -9999.0)


def written(tokens: Iterable[Logprob]) -> list[Raw]:
    return members([_body(x) | {"top_logprobs": [*map(_body, x.top)]} for x in tokens])


def members(values: list[Json]) -> list[Raw]:
    return [Raw(encode(values)[1:-1])] if values else []


def _body(token: Logprob) -> Json:
    text, logprob = scored(token)
    return {"token": text, "logprob": logprob, "bytes": list(token.token)}


class Bound(Transform):
    def __init__(self, limit: int, copies: int) -> None:
        """The reply's end holds so many `copies` of each logprob."""
        self._limit, self._copies, self._count = limit, copies, 0

    def feed(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is Logprobs:
                self._count += self._copies * sum(1 + len(token.top) for token in event.tokens)
        if self._count > self._limit:
            raise InvalidRequest(
                f"This reply may keep {self._limit // self._copies} logprobs (limits.logprobs). "
                "Ask for fewer tokens or alternatives, or stream from Chat Completions.",
                param="logprobs",
                code="limit_exceeded",
            )
        if self._count > _HEAVY:
            HEAVY.set(True)
        return events
