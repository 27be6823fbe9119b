"""Starting a round whose prompt has images. Only the worker knows how many tokens those take, so
the context is checked when it first answers, which is still before the client is answered."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import structs

from proxy.backends.tokens.sampling import reply_length
from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.request import Request, amended
from proxy.workers.adapter import Chunk, Job
from proxy.workers.lease import Attempt, Source


async def measured(
    request: Request,
    job: Job,
    context: int | None,
    send: Callable[[int], Awaitable[Attempt[Chunk]]],
) -> tuple[Attempt[Chunk], int, int]:
    """The attempt, the prompt's true length, and the reply's limit. `send` takes a limit."""
    sampling, bare = job.sampling, len(job.prompt.ids)
    try:
        hopeful = reply_length(request, amended(sampling, clamp=True), bare, context)
        attempt, first = await _begun(await send(hopeful))
    except ContextOverflow as error:
        # SGLang refuses a limit that the images leave no room for, and says how long they are.
        if error.param != "max_tokens" or not error.prompt_tokens:
            raise
        limit = reply_length(request, sampling, error.prompt_tokens, context)
        attempt, first = await _begun(await send(limit))
    try:
        if first.prompt_tokens == bare:
            raise unseen("the worker ignores images")
        prompt = first.prompt_tokens or bare
        return attempt, prompt, reply_length(request, sampling, prompt, context)
    except InvalidRequest:
        attempt.source.cancel()
        raise


def unseen(why: str) -> InvalidRequest:
    return InvalidRequest(why, param="items", code="unsupported_content")


async def _begun(attempt: Attempt[Chunk]) -> tuple[Attempt[Chunk], Chunk]:
    try:
        first = await attempt.source.read()
    except BaseException:
        attempt.source.cancel()
        raise
    return structs.replace(attempt, source=_Unread(first, attempt.source)), first


@dataclass(slots=True)
class _Unread:
    _first: Chunk | None
    _rest: Source[Chunk]

    async def read(self) -> Chunk:
        first, self._first = self._first, None
        return first or await self._rest.read()

    def cancel(self) -> None:
        self._rest.cancel()
