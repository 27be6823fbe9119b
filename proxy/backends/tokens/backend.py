"""The backend for token-level workers: a prompt's ids go out, and events come back."""

import random
from dataclasses import replace
from functools import partial

from proxy.backends.defaults import defaults, with_defaults
from proxy.backends.hints import hint
from proxy.backends.tokens import sampling
from proxy.backends.tokens.decoder import TokenDecoder
from proxy.config.models import ModelSettings
from proxy.context import ModelFacts
from proxy.core.errors import InvalidRequest
from proxy.core.events import Finish, Usage
from proxy.core.request import Prompt, Request
from proxy.core.stream import Middleware, Stream, replay
from proxy.model import Model
from proxy.prompt import PromptStage
from proxy.telemetry.tracing import trace_headers
from proxy.workers.adapter import Chunk, Job, WorkerInfo
from proxy.workers.lease import Attempt
from proxy.workers.pool import Pool
from proxy.workers.worker import Worker


class TokenBackend:
    def __init__(self, pool: Pool, model: Model, info: WorkerInfo, settings: ModelSettings) -> None:
        self._pool, self._model, self._settings = pool, model, settings
        context, start = self._context(info), info.grammar_start
        self.facts = ModelFacts(settings, model.formats, False, context, info.grammars, start)
        self.protocol = info.protocol
        self.prompt: Middleware | None = PromptStage(model, settings, context)
        self._defaults = defaults(settings, model.sampling, info.sampling)
        self._vocabulary = info.vocab_size or model.tokenizer.vocab_size
        self._eos = frozenset((*model.eos_ids, *info.eos_ids))
        special = model.tokenizer.special_ids
        self._special = frozenset(special)
        markers, every = "\0".join(model.formats.markers), model.formats.special_tokens
        shown = {token: text for token, text in special.items() if every or text in markers}
        self._hidden = self._special - shown.keys()
        self._markers = tuple(sorted({*shown.values(), *model.formats.markers}))

    async def __call__(self, request: Request) -> Stream:
        prompt = request.prompt
        if prompt is None or not prompt.ids:
            raise InvalidRequest("The prompt is empty.", param=sampling.prompt_param(request))
        if request.purpose == "count":
            return replay([Finish("stop", Usage(len(prompt.ids)))])
        sampling.check_ids(request.sampling, self._vocabulary)
        lease = await self._pool.lease(hint(request), partial(self._send, request, prompt))
        stream = Stream(lease)
        stream.caught_up = lease.caught_up
        stream.warnings += sampling.ignored(request, lease.worker.info)
        return stream

    async def _send(self, request: Request, prompt: Prompt, worker: Worker) -> Attempt[Chunk]:
        asked = with_defaults(request.sampling, self._defaults)
        context = self._context(worker.info)
        length = sampling.reply_length(request, asked, len(prompt.ids), context)
        ends = frozenset() if asked.ignore_eos else self._eos
        if asked.stop_token_ids:
            ends = ends.union(asked.stop_token_ids)
        raw = request.raw is not None
        job = Job(
            f"{request.id}-{random.getrandbits(32):08x}",
            prompt,
            replace(asked, max_tokens=length, stop_token_ids=tuple(sorted(ends))),
            request.grammar,
            () if raw else self._markers,
            trace_headers(),
        )
        scanner = None if raw else self._model.formats.scanner_for(request)
        hidden = self._special if raw else self._hidden
        decoder = TokenDecoder(
            request, job, worker.key, self._model.tokenizer, scanner, ends, hidden
        )
        chunks = await worker.adapter.generate(job)
        return Attempt(chunks, decoder.decode, _has_output, chunks)

    def _context(self, info: WorkerInfo) -> int | None:
        """The worker's word counts above the model's files, since engines stretch or shrink it."""
        known = filter(None, (self._settings.context_length, info.context_length))
        return min(known, default=self._model.context_length)


def _has_output(chunk: Chunk) -> bool:
    return bool(chunk.ids or chunk.text or chunk.finish)
