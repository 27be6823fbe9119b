"""What `max_tokens` means where a worker would refuse it: at zero, and beyond the context."""

from collections.abc import Awaitable
from dataclasses import dataclass, replace

from proxy.core.errors import ContextOverflow
from proxy.core.events import Event, Finish, Started
from proxy.core.request import Request
from proxy.core.stream import Next, Stream, Transform

_LEAST_ROOM = 256
"""Or a sixteenth of a small context. With less, a refusal serves the client better than a stump of
a reply, since agents shorten their history when they get one."""


def prompt_only(request: Request, call_next: Next) -> Awaitable[Stream]:
    """A request for no tokens has the prompt read, and so cached. Workers need one to write."""
    return (
        _unanswered(request, call_next) if request.sampling.max_tokens == 0 else call_next(request)
    )


async def _unanswered(request: Request, call_next: Next) -> Stream:
    sampling = replace(request.sampling, max_tokens=1)
    return (await call_next(replace(request, sampling=sampling))).pipe(_Silence())


class _Silence(Transform):
    def feed(self, events: list[Event]) -> list[Event]:
        kept: list[Event] = [event for event in events if type(event) is Started]
        if type(last := events[-1]) is Finish:
            kept.append(Finish("length", replace(last.usage, completion=0, reasoning=0)))
        return kept


@dataclass(frozen=True, slots=True)
class Ceiling:
    """Lowers a `max_tokens` that does not fit to the room that is left, with a warning."""

    context: int | None

    def __call__(self, request: Request, call_next: Next) -> Awaitable[Stream]:
        if request.sampling.max_tokens is None or request.sampling.clamp:
            return call_next(request)
        return self._fit(request, request.sampling.max_tokens, call_next)

    async def _fit(self, request: Request, asked: int, call_next: Next) -> Stream:
        # Where the counts are known here, the request need not wait in the queue twice.
        prompt = request.prompt
        room = _room(len(prompt.ids) if prompt and not prompt.images else None, self.context)
        if not room or room >= asked:
            try:
                return await call_next(request)
            except ContextOverflow as error:
                room = _room(error.prompt_tokens, error.context_length)
                if error.param != "max_tokens" or room == 0:
                    raise
        sampling = replace(request.sampling, max_tokens=min(room or asked, asked), clamp=True)
        stream = await call_next(replace(request, sampling=sampling))
        stream.warnings.append(
            f"the limit of {asked} output tokens was lowered to the room left in the context"
            + (f", {room}" if room else "")
        )
        return stream


def _room(prompt: int | None, context: int | None) -> int | None:
    """None if it is not known, and 0 if almost none is left."""
    if prompt is None or context is None:
        return None
    return context - prompt if context - prompt >= min(_LEAST_ROOM, context // 16) else 0
