"""What an API is made of. The responder does everything that is the same for all of them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from proxy.api import body
from proxy.config.server import Limits
from proxy.core.errors import ProxyError
from proxy.core.events import Event, Usage
from proxy.core.request import Caller, Json, Request
from proxy.core.stream import Next


@dataclass(slots=True)
class Incoming:
    """An HTTP request that has passed the guard and the limits."""

    id: str
    """32 hex digits. It is the `x-request-id` too, unless the client sent its own."""
    caller: Caller
    body: Json
    """Without its null fields. Empty unless the method is POST."""
    path: Mapping[str, str]
    query: Mapping[str, str]
    warm_up: bool = False
    """It is checked and remembered, but no model answers it."""


class Encoder(Protocol):
    """Writes one reply. A streamed one calls `feed` and then `end` or `fail`; any other calls
    `hold` and then `fold`."""

    def feed(self, events: list[Event]) -> bytes:
        """The server-sent events for one batch."""

    async def end(self) -> bytes: ...

    async def fail(self, error: ProxyError) -> bytes:
        """End a stream whose status has gone out, perhaps before any `feed`."""

    def hold(self, events: list[Event]) -> None:
        """Take in a part of a long reply, so that its end is little work."""

    async def fold(self, events: list[Event]) -> Json:
        """The whole body, from the rest of the events."""


@dataclass(slots=True)
class Exchange:
    """A generation to run, and how to write it."""

    requests: Sequence[Request]
    """One, but for a batch of completions."""
    encoder: Encoder
    streamed: bool
    warnings: Sequence[str] = ()
    fields: Mapping[str, str] = field(default_factory=dict)
    """Adds to `Operation.fields`, where this request chose between two names."""
    keep_alive: Callable[[], bytes] | None = None
    """Gives the event that breaks a long silence. Without one, a comment does."""
    copies: int = 0
    """How often the reply's end holds each logprob."""
    generate: Next | None = None
    """Runs a request in place of the gateway, where the API has a step of its own around it."""


@dataclass(slots=True)
class Answer:
    body: Json | msgspec.Raw
    usage: Usage = field(default_factory=Usage)
    warnings: Sequence[str] = ()


@dataclass(slots=True)
class Errand:
    """Work for a model that is no generation, and has its whole answer at once."""

    model: str
    run: Callable[[], Awaitable[Answer]]


@dataclass(frozen=True, slots=True)
class Operation:
    method: str
    path: str
    """In Starlette's notation."""
    handle: Callable[[Incoming], Awaitable[Exchange | Errand | Json]]
    error_body: Callable[[ProxyError], Json]
    fields: Mapping[str, str] = field(default_factory=dict)
    """This API's names for the values of `ProxyError.param`, where they differ."""
    parse: Callable[[bytes, Limits], Json] = body.parse


def refusal(
    method: str, path: str, error: ProxyError, error_body: Callable[[ProxyError], Json]
) -> Operation:
    """So a refusal is counted and traced as any other, and its request's body is bounded."""

    async def refuse(_: Incoming) -> Json:
        raise error

    return Operation(method, path, refuse, error_body)


encode = msgspec.json.Encoder().encode


def sse(data: Json, event: str | None = None) -> bytes:
    head = b"" if event is None else b"event: %b\n" % event.encode()
    return b"%bdata: %b\n\n" % (head, encode(data))
