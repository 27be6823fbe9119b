"""The backend for token-level workers: a prompt's ids go out, and events come back."""

from dataclasses import replace

from proxy.backends.defaults import defaults, with_defaults
from proxy.backends.sight import Sight
from proxy.backends.tokens import sampling
from proxy.backends.tokens.decoder import TokenDecoder
from proxy.backends.tokens.round import Site, TokenRound
from proxy.config.models import ModelSettings
from proxy.context import ModelFacts
from proxy.core.burst import BURST
from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.events import Finish, Usage
from proxy.core.request import Request, Sampling
from proxy.core.stream import Middleware, Stream, replay, usage_of
from proxy.model import Model
from proxy.model.template.messages import NO_PLACE
from proxy.prompt import PromptStage
from proxy.prompt.images import Speller
from proxy.workers.adapter import Job, WorkerInfo
from proxy.workers.pool import Pool
from proxy.workers.serving import unmet


class TokenBackend:
    def __init__(self, pool: Pool, model: Model, info: WorkerInfo, settings: ModelSettings) -> None:
        self._model, self._settings, self._info = model, settings, info
        context = self._context(info)
        grammars = info.grammars, info.grammar_start, info.grammar_dialect
        self._defaults = defaults(settings, model.sampling, info.sampling)
        self.protocol = info.protocol
        self.stage = stage = PromptStage(model, settings, context)
        self.prompt: Middleware | None = stage
        self._site = Site(pool, model, stage.encode_rest, self._context, settings.pool.resumes > 0)
        sees = settings.images.enabled is not False and not self.sight().blind
        self.facts = ModelFacts(
            settings, model.formats, False, context, *grammars, self._defaults, sees
        )
        self._vocabulary = info.vocab_size or model.tokenizer.vocab_size
        self._eos = frozenset((*model.eos_ids, *info.eos_ids))
        special = model.tokenizer.special_ids
        self._special = frozenset(special)
        markers, every = "\0".join(model.formats.markers), model.formats.special_tokens
        shown = {token: text for token, text in special.items() if every or text in markers}
        self._hidden = self._special - shown.keys()
        self._markers = tuple(sorted({*shown.values(), *model.formats.markers}))

    def sight(self) -> Sight:
        """A round with images goes to a worker that sees, so one of those is enough."""
        infos = [self._info, *(x.info for x in self._site.pool.workers if not x.error)]
        if not (seeing := [info for info in infos if not info.blind]):
            return Sight(self._info.blind, True)
        if not self._model.template.plain.placeholder():
            return Sight(NO_PLACE, True)
        return Sight(None, True, min(filter(None, (x.max_images for x in seeing)), default=None))

    async def __call__(self, request: Request) -> Stream:
        await BURST.pause()
        prompt = request.prompt
        if prompt is None or not prompt.ids:
            raise InvalidRequest("The prompt is empty.", param=sampling.prompt_param(request))
        if request.purpose == "count":
            count = await self._measure(request) if prompt.images else len(prompt.ids)
            return replay([Finish("stop", Usage(count))])
        sampling.check_ids(request.sampling, self._vocabulary)
        sampling.check_adapter(request)
        asked = with_defaults(request.sampling, self._defaults)
        ends = frozenset() if asked.ignore_eos else self._eos
        if asked.stop_token_ids:
            ends = ends.union(asked.stop_token_ids)
        model, raw = self._model, request.raw is not None
        job = Job(request.id, prompt, asked, request.grammar, () if raw else self._markers)
        if prompt.images and (placeholder := model.template.choose(request.tools).placeholder()):
            job.speller = Speller(model, placeholder)
        hidden = self._special if raw else self._hidden
        decoder = TokenDecoder(request, model.tokenizer, self._site.encode, ends, hidden)
        round = TokenRound(self._site, request, job, decoder)
        await round.start()
        stream = Stream(round)
        stream.caught_up, stream.steering = round.caught_up, round
        worker = round.lease.worker
        stream.warnings += sampling.ignored(request, worker.info) + unmet(request.serving, worker)
        return stream

    async def _measure(self, request: Request) -> int:
        """Only a worker knows how long images are, and it tells by generating."""
        shortest = replace(request, purpose="generate", sampling=Sampling(max_tokens=1))
        try:
            return (await usage_of(await self(shortest))).prompt
        except ContextOverflow as error:
            if error.prompt_tokens is None:
                raise
            return error.prompt_tokens

    def _context(self, info: WorkerInfo) -> int | None:
        """The worker's word counts above the model's files, since engines stretch or shrink it."""
        ours, theirs = self._settings.context_length, info.context_length
        if ours and theirs:
            return min(ours, theirs)
        return ours or theirs or self._model.context_length
