"""One round: one sequence of tokens, read by one decoder, and written by one lease or several.

Each new lease is given the prompt and the output so far as its own prompt, which the engine's
prefix cache makes cheap. It takes the place of the old one only once it has answered, so a failure
to go on changes nothing.
"""

import random
import sys
from bisect import insort
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Self

import structlog
from msgspec import structs

from proxy.backends.hints import hint
from proxy.backends.tokens.decoder import TokenDecoder
from proxy.backends.tokens.images import measured, unseen
from proxy.backends.tokens.sampling import reply_length
from proxy.core.errors import ProxyError, WorkerFailed
from proxy.core.events import Event, Finish, Started
from proxy.core.items import Call
from proxy.core.request import Grammar, Prompt, Request, amended
from proxy.model import Model
from proxy.prompt import TokenIds
from proxy.telemetry.metrics import CONTINUATIONS
from proxy.telemetry.tracing import note, trace_headers
from proxy.workers.adapter import Chunk, Job, TokenLogprob, WorkerInfo
from proxy.workers.lease import Attempt, Lease
from proxy.workers.pool import Pool
from proxy.workers.serving import fitted
from proxy.workers.worker import Worker

log = structlog.get_logger(__name__)

_NEVER = sys.maxsize


@dataclass(frozen=True, slots=True)
class Site:
    """What the rounds of one model share."""

    pool: Pool
    model: Model
    encode: Callable[[str], TokenIds]
    context: Callable[[WorkerInfo], int | None]
    movable: bool


class TokenRound:
    """The source of a `Stream`, and its `Steering`."""

    lease: Lease[Chunk]

    def __init__(self, site: Site, request: Request, job: Job, decoder: TokenDecoder) -> None:
        self._site, self._request, self._job, self._decoder = site, request, job, decoder
        self._hint, self._place = hint(request), site.pool.place()
        self._origin = self._grammar = request.grammar
        """The grammar that was last given, and the one that is in force."""
        self._origin_from = self._grammar_from = 0
        self._watched = _NEVER
        self._watches: list[tuple[int, Callable[[], Awaitable[object]]]] = []
        """The nearest is first, and `_watched` is its place."""
        self._unread: Chunk | None = None
        """The part of a chunk that lies past the watched token."""
        self._appended: list[Event] = []
        self._broken: ProxyError | None = None
        self._sent = self._over = False
        self.provisional = False

    async def start(self) -> None:
        self.lease = await self._site.pool.lease(self._hint, self._send_first, self._place)
        self._decoder.written_by(self.lease.worker.key)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[list[Event]]:
        if self._watches or self._over or self._appended or self._unread or self._broken:
            return self._steered()
        return self.lease.__anext__()

    async def _steered(self) -> list[Event]:
        decoder = self._decoder
        if self._over:
            self._place.leave()
            raise StopAsyncIteration
        while decoder.count >= self._watched and not (decoder.end or decoder.mid_character):
            _, callback = self._watches.pop(0)
            self._watched = self._watches[0][0] if self._watches else _NEVER
            await callback()
        if self._appended:
            events, self._appended = self._appended, []
            return self._sending(events)
        if unread := self._unread:
            self._unread = None
            return self._decode(unread)
        return await (self._outlive(self._broken) if self._broken else self.lease.__anext__())

    def _sending(self, events: list[Event]) -> list[Event]:
        if events and (last := type(events[-1])) is not Started:
            self._sent = True
            if last is Finish:
                self._over = True
                self.lease.end()
                if not self.provisional:  # Or else it may yet go on.
                    self._place.leave()
        return events

    async def aclose(self) -> None:
        self._over = True
        self._place.leave()
        self.lease.end()

    def caught_up(self) -> bool:
        return self._unread is None and self.lease.caught_up()

    @property
    def prompt_tokens(self) -> int:
        return self._decoder.prompt

    @property
    def ids(self) -> Sequence[int] | None:
        return self._decoder.ids if self._decoder.exact else None

    @property
    def tokens(self) -> int:
        return self._decoder.count

    @property
    def reasoning_tokens(self) -> int:
        return self._decoder.reasoning

    @property
    def limit(self) -> int:
        return self._decoder.limit

    @property
    def thinking(self) -> bool:
        return self._decoder.thinking

    def output(self) -> str:
        return self._site.model.tokenizer.decode(self._decoder.ids)

    def length(self, text: str) -> int:
        return len(self._site.encode(text))

    def watch(self, tokens: int, callback: Callable[[], Awaitable[object]]) -> None:
        insort(self._watches, (tokens, callback), key=itemgetter(0))
        self._watched = self._watches[0][0]

    async def go_on(
        self,
        cause: str,
        *,
        append: str = "",
        keep: int | None = None,
        grammar: Grammar | None = None,
        within: str = "",
        calls: int = 0,
    ) -> None:
        decoder, kept = self._decoder, self._decoder.ids
        if keep is not None:
            whole, torn = decoder.split(keep)
            kept = [*kept[:whole], *torn]
        added = self._site.encode(append)
        ids = [*kept, *added]
        await self._continue(cause, ids, grammar or await self._grammar_after(ids))
        if grammar:
            self._origin, self._origin_from = grammar, len(ids)
        if keep is not None:
            calls += sum(type(item) is Call for item in self._request.items)
            tool_format = self._grammar.tool_format if self._grammar else None
            formats = self._site.model.formats
            scanner = formats.scanner("", self._request.tools, calls, tool_format, "closed")
            scanner.feed(within)
            decoder.rewind(kept)
            decoder.read_with(scanner, self._grammar is not None)
        # What is appended was certain, and stands among the logprobs so that they spell the output.
        odds = [TokenLogprob(id, 0.0) for id in added if self._job.sampling.logprobs is not None]
        full = decoder.count + len(added) >= decoder.limit
        self._appended += decoder.decode(
            Chunk(added, None, odds, finish="length" if full else None)
        )
        decoder.written_by(self.lease.worker.key)

    async def _outlive(self, error: ProxyError) -> list[Event]:
        """Go on after a lease that broke, or raise its error."""
        decoder = self._decoder
        if decoder.end or decoder.count >= decoder.limit:  # Only the worker's last word is lost.
            return self._sending(decoder.decode(Chunk(finish="length")))
        if not self._site.pool.may_resume(self._hint, error):
            await self.aclose()
            raise error
        anew = self._grammar is not None and not self._sent
        ids = [] if anew else decoder.ids
        try:
            grammar = self._request.grammar if anew else await self._grammar_after(ids)
            await self._continue("worker_lost", ids, grammar)
        except ProxyError as failure:
            log.warning("round not resumed", model=self._request.model, cause=failure.code)
            await self.aclose()
            raise error from None
        if anew:
            decoder.rewind(ids)
            self._read_from_the_start()
        decoder.written_by(self.lease.worker.key)
        return []

    async def _grammar_after(self, ids: Sequence[int]) -> Grammar | None:
        if self._origin is None or len(ids) == self._grammar_from:
            return self._grammar
        if self._origin.rest is None:
            raise WorkerFailed("The round cannot go on in mid-grammar.", code="not_resumable")
        return await self._origin.rest(self._site.model.tokenizer.decode(ids))

    async def _continue(self, cause: str, ids: Sequence[int], grammar: Grammar | None) -> None:
        """Put a lease for what follows `ids` in the place of the old one."""
        decoder, old = self._decoder, self.lease.worker
        self.lease.end()  # First, since a worker may have room for one round only.
        self._broken = WorkerFailed("The worker did not take up the round again.")
        self._hint.home, self._hint.grammar = old.key, grammar.kind if grammar else None
        if (written := decoder.count + len(ids) - len(decoder.ids) if ids else 0) < decoder.limit:
            send = partial(self._send_rest, ids, written, grammar)
            self.lease = await self._site.pool.resume(self._hint, send, self._place)
        self._broken = self._unread = None
        self._grammar, self._grammar_from, self._over = grammar, len(ids), False
        CONTINUATIONS.labels(self._request.model, cause).inc()
        note("continued", cause=cause, tokens=written, worker=self.lease.worker.key)

    async def _send_first(self, worker: Worker) -> Attempt[Chunk]:
        job, context = self._job, self._site.context(worker.info)
        if job.prompt.images:
            attempt = await self._send_measured(worker, context)
        else:
            length = reply_length(self._request, job.sampling, len(job.prompt.ids), context)
            self._decoder.limit = length
            attempt = await self._send(worker, job, length, job.sampling.min_tokens)
        self._read_from_the_start()  # Here it costs the first token no time.
        return attempt

    def _read_from_the_start(self) -> None:
        request, formats = self._request, self._site.model.formats
        scanner = formats.scanner_for(request) if request.raw is None else None
        self._decoder.read_with(scanner, bound=request.grammar is not None)

    async def _send_measured(self, worker: Worker, context: int | None) -> Attempt[Chunk]:
        if worker.info.blind:
            raise unseen(worker.info.blind)
        job, decoder = self._job, self._decoder
        attempt, decoder.prompt, decoder.limit = await measured(
            self._request,
            job,
            context,
            lambda most: self._send(worker, job, most, job.sampling.min_tokens),
        )
        return attempt

    def _send_rest(
        self, ids: Sequence[int], written: int, grammar: Grammar | None, worker: Worker
    ) -> Awaitable[Attempt[Chunk]]:
        job = self._job
        whole = TokenIds.join([TokenIds.of(job.prompt.ids), TokenIds.of(ids)])
        prompt = Prompt(whole, images=job.prompt.images)
        room = (self._site.context(worker.info) or _NEVER) - self._decoder.prompt - len(ids)
        length = max(min(self._decoder.limit - written, room), 1)
        least = min((job.sampling.min_tokens or 0) - written, length)
        job = structs.replace(job, prompt=prompt, grammar=grammar)
        if self._origin and not grammar:
            job.begun = self._origin, self._site.model.tokenizer.decode(ids[self._origin_from :])
        return self._send(worker, job, length, least if least > 0 else None)

    async def _send(self, worker: Worker, job: Job, most: int, least: int | None) -> Attempt[Chunk]:
        ends = tuple(sorted(self._decoder.ends))
        sampling = amended(job.sampling, max_tokens=most, min_tokens=least, stop_token_ids=ends)
        id = f"{job.id}-{random.getrandbits(32):08x}"
        headers, serving = trace_headers(), fitted(self._request.serving, worker)
        sent = Job(id, job.prompt, sampling, job.grammar, job.markers, headers, job.begun, serving)
        sent.speller = job.speller
        chunks = await worker.adapter.generate(sent)
        in_call = self._decoder.opens_call
        return Attempt(
            chunks, self._decode, _has_output, chunks, self._site.movable, in_call, self._outlive
        )

    def _decode(self, chunk: Chunk) -> list[Event]:
        if chunk.text is not None:
            self.provisional = True
        elif self._watched is not _NEVER:
            room = max(self._watched - self._decoder.count, 1)
            if len(chunk.ids) > room:
                ids, logprobs = chunk.ids[room:], chunk.logprobs[room:]
                self._unread = structs.replace(chunk, ids=ids, logprobs=logprobs)
                chunk = Chunk(chunk.ids[:room], None, chunk.logprobs[:room], chunk.cached_tokens)
        return self._sending(self._decoder.decode(chunk))


def _has_output(chunk: Chunk) -> bool:
    return bool(chunk.ids or chunk.text or chunk.finish)
