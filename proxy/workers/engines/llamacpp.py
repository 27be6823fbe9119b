"""llama.cpp's `/completion`.

Its stream skips the ids of tokens that end inside a character, so chunks carry its text.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from proxy.config.models import ModelSettings
from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.core.request import Grammar, Json, Serving
from proxy.workers.adapter import Chunk, Chunks, Job, TokenLogprob, WorkerInfo
from proxy.workers.engines import fields, gbnf
from proxy.workers.engines.base import TEXT_ONLY, DecodedChunks, HttpEngine, counting, stated
from proxy.workers.engines.llamacpp_images import pictured
from proxy.workers.engines.llamacpp_loras import Loras
from proxy.workers.engines.llamacpp_model import Props, RemoteModel
from proxy.workers.transport.http import HttpTransport

_A_TILDE = Grammar("grammar", 'root ::= "a~"')


class _Odds(msgspec.Struct):
    id: int
    logprob: float | None = None
    top_logprobs: "tuple[_Odds, ...]" = ()


class _Timings(msgspec.Struct):
    cache_n: int = 0


class _Event(msgspec.Struct):
    content: str = ""
    tokens: tuple[int, ...] = ()
    tokens_predicted: int = 0
    tokens_evaluated: int = 0
    completion_probabilities: tuple[_Odds, ...] = ()
    stop: bool = False
    stop_type: str | None = None
    stopped_limit: bool = False
    """Older builds have this in place of `stop_type`."""
    timings: _Timings | None = None
    error: Any = None


class _Status(msgspec.Struct):
    value: str = ""
    args: tuple[str, ...] = ()
    """The command of the process that a router starts for the model, each time on a new port."""


class _Card(msgspec.Struct):
    id: str
    aliases: tuple[str, ...] = ()
    meta: dict[str, Any] | None = None
    status: _Status = msgspec.field(default_factory=_Status)


class _Listing(msgspec.Struct):
    data: list[_Card] | None = None


_parse = msgspec.json.Decoder(_Event).decode


class LlamaCpp(HttpEngine):
    """A router loads the model that it is asked about, and unloads the one that it was asked about
    longest ago. So a model of a router is examined only once for each time that it is loaded."""

    def __init__(self, transport: HttpTransport, settings: ModelSettings) -> None:
        super().__init__(transport, settings)
        self._router = self._reloaded = False
        self._model: RemoteModel | None = None
        self._loras = Loras(transport)
        self._loaded = _Card("")
        """The model's card when it was examined. That of an unloaded model says less."""
        self._readings: dict[tuple[int, ...], str | None] = {}

    @property
    def dropped(self) -> bool | None:
        return self._reloaded or super().dropped

    async def describe(self) -> WorkerInfo:
        props = await stated(self._transport, Props, "/props")
        self._router, cards = props.role == "router", await self._cards()
        card = self._choose(cards) if self._router else next(iter(cards), None)
        if not self._router:
            self._model = await RemoteModel.ask(self._transport, self._served_name, props)
            await self._loras.ask()
            self.loras = [*self._loras.named]
        elif card is None:
            return WorkerInfo("llamacpp")
        elif not self._model or self._is_reloaded(card):
            self._model = await RemoteModel.ask(self._transport, card.id)
            self._served_name, self._readings = card.id, {}
            self._loaded, self._reloaded = self._choose(await self._cards()) or card, False
        card = self._loaded if self._router else card
        props = self._model.props
        return WorkerInfo(
            "llamacpp",
            model=self._served_name or (card.id if card else None),
            tokenizer=props.model_path or None,
            context_length=props.default_generation_settings.n_ctx or None,
            vocab_size=card.meta.get("n_vocab") if card and card.meta else None,
            grammar_start="first_token",
            grammars=fields.ALL_GRAMMARS - {"regex", "structural_tag"},
            unsupported=frozenset({"min_tokens"}),
            launch=props.launch,
            sample=self._model.sample,
            blind=None if props.modalities.get("vision") else TEXT_ONLY,
        )

    async def check(self) -> None:
        await self._transport.get("/health", "/props", "/v1/models")
        if self.loras:
            await self._loras.ask()
        if self._router and (card := self._choose(await self._cards())):
            self._reloaded = self._is_reloaded(card)

    async def fetch_tokenizer(self, folder: Path) -> bool:
        return self._model is not None and await self._model.write_header(folder)

    async def spell(self, ids: Sequence[int]) -> str | None:
        if not self._router:
            return await super().spell(ids)
        if (key := tuple(ids)) not in self._readings:
            self._readings[key] = await super().spell(ids)
        return self._readings[key]

    def serving_fields(self, serving: Serving) -> Json:
        return self._loras.fields(serving.adapter)

    async def _cards(self) -> list[_Card]:
        return (await stated(self._transport, _Listing, "/v1/models")).data or []

    def _choose(self, cards: list[_Card]) -> _Card | None:
        """Which of a router's models this is. None if it stands for them all."""
        settings = self._settings
        by_name = {name: card for card in cards for name in (*card.aliases, card.id)}
        if settings.open_ended:
            self.offered = {name: card.id for name, card in by_name.items()}
        if chosen := by_name.get(self._served_name or settings.name):
            return chosen
        if len(cards) == 1 and not self._served_name:
            return cards[0]
        if cards and settings.open_ended:
            return None
        names = ", ".join(card.id for card in cards) or "no model"
        wanted = self._served_name or settings.name
        raise WorkerFailed(f"The router has {names}, and not {wanted!r}; check served_name.")

    def _is_reloaded(self, card: _Card) -> bool:
        return card.status.value == "loaded" and card.status.args != self._loaded.status.args

    async def generate(self, job: Job) -> Chunks:
        sampling = job.sampling
        body = {
            "prompt": fields.prompt_ids(job.prompt),
            "stream": True,
            "cache_prompt": True,
            "return_tokens": True,
            "preserved_tokens": job.markers,
            "logit_bias": list((sampling.logit_bias or {}).items()),
            "ignore_eos": sampling.ignore_eos,
            "n_probs": 0 if sampling.logprobs is None else max(sampling.logprobs, 1),
            **fields.given(sampling, "temperature", *fields.RANDOM, "seed", n_predict="max_tokens"),
            **fields.given(sampling, "frequency_penalty", "presence_penalty"),
            **fields.given(sampling, repeat_penalty="repetition_penalty"),
            **(_constraint(job.grammar) if job.grammar else {}),
            **self.serving_fields(job.serving),
        }
        if self._served_name:
            body["model"] = self._served_name
        if job.prompt.images:
            body["prompt"] = await pictured(self._transport, job, self._served_name)
        if job.grammar and job.grammar.kind == "grammar":
            await self._try_grammar(body, job)
        # The fields that feed a grammar are internal, so they are tried first.
        if job.begun and await self._first_token(body | _fed(_A_TILDE, "a"), job) == "~":
            body |= _fed(*job.begun)
        return await self._send(body, job)

    async def _send(self, body: dict[str, Any], job: Job) -> Chunks:
        events = await self._transport.stream("/completion", body, job.headers)
        decode = _Reader(self._transport, job).decode
        return DecodedChunks(
            events, counting(job, decode, lambda data: _parse(data).tokens_evaluated)
        )

    async def _try_grammar(self, body: dict[str, Any], job: Job) -> None:
        gbnf.judge(await self._first_token(body | {"grammar": gbnf.trial(body["grammar"])}, job))

    async def _first_token(self, body: dict[str, Any], job: Job) -> str | None:
        chunks = await self._send(body | {"n_predict": 1}, job)
        try:
            return (await chunks.read()).text
        finally:
            chunks.cancel()


class _Reader:
    """Matches stop tokens, which llama.cpp does not take."""

    def __init__(self, transport: HttpTransport, job: Job) -> None:
        self._transport = transport
        self._stops = frozenset(job.sampling.stop_token_ids)
        self._alternatives = job.sampling.logprobs or 0
        self._limit = job.sampling.max_tokens or math.inf
        self._stopped_at = 0

    def decode(self, data: bytes) -> Chunk | None:
        event = _parse(data)
        if event.error:
            raise self._transport.failure(event.error)
        # One event past a stop token is read: if it is the last, it has the cached count.
        if event.stop or self._stopped_at:
            cut = event.stopped_limit or event.tokens_predicted >= self._limit
            reason = event.stop_type or ("limit" if cut else "eos")
            return Chunk(
                text="" if self._stopped_at else event.content,
                cached_tokens=event.timings.cache_n if event.timings else 0,
                completion_tokens=self._stopped_at or event.tokens_predicted,
                finish="stop" if self._stopped_at else fields.finish(reason),
            )
        chunk = Chunk(event.tokens, event.content, completion_tokens=event.tokens_predicted)
        if not self._stops.isdisjoint(event.tokens):
            self._stopped_at, chunk.text = event.tokens_predicted, ""
        chunk.logprobs = [self._logprob(each) for each in event.completion_probabilities]
        return chunk if event.tokens_predicted or chunk.text or chunk.ids else None

    def _logprob(self, odds: _Odds) -> TokenLogprob:
        tops = ((top.id, top.logprob) for top in odds.top_logprobs)
        return fields.logprob(odds.id, odds.logprob, tops, self._alternatives)


def _fed(grammar: Grammar, text: str) -> dict[str, Any]:
    return _constraint(grammar) | {"generation_prompt": text, "grammar_type": "tool_calls"}


def _constraint(grammar: Grammar) -> dict[str, Any]:
    if grammar.kind == "choice":
        return {"grammar": gbnf.choice(fields.choices(grammar))}
    grammar = fields.basic(grammar)
    if grammar.kind == "json_schema":
        return {"json_schema": msgspec.Raw(grammar.value)}
    if grammar.kind == "grammar":
        return {"grammar": grammar.value}
    # The server would ignore a field that it does not know, and generate freely.
    raise InvalidRequest(f"llama.cpp cannot enforce a {grammar.kind}.", param="constraint")
