"""The bottom of the chain: a request becomes a round on a worker, and its output events.

A model has one of two backends. All that differs between them is behind this type.
"""

from typing import Protocol

from proxy.backends.sight import Sight
from proxy.context import ModelFacts
from proxy.core.request import Request
from proxy.core.stream import Middleware, Stream


class Backend(Protocol):
    facts: ModelFacts
    protocol: str
    """That of its workers, for traces."""
    prompt: Middleware | None
    """The stage that sets `Request.prompt`. None if the workers render their own."""

    def sight(self) -> Sight:
        """Which attachments its workers take now."""

    async def __call__(self, request: Request) -> Stream:
        """Run one round. If the purpose is to count, the stream holds only a `Finish`."""
