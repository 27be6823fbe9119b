"""A model that says what it is told to, apart from the protocol that it is served over."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from tokenizers import Tokenizer

from proxy.core.request import Grammar, Sampling

_BLOCK = 16
_HISTORY = 10_000
_CACHED_BLOCKS = 1_000_000


@dataclass(eq=False)
class Reply:
    """One answer. A place in it is a count of tokens, or the end of a piece of `text`."""

    text: str = ""
    _: KW_ONLY
    ids: Sequence[int] | None = None
    """The exact tokens, in place of `text`."""
    eos: bool = True
    """Whether the end-of-turn token follows."""
    per_chunk: int = 1
    pace: float = 0
    """Seconds before each chunk."""
    hold_at: int | str | None = None
    """Wait at this place until `release` is called."""
    break_at: int | str | None = None
    """Fail at this place."""
    refuse: int | None = None
    """Refuse the request with this HTTP status, or the gRPC status that stands for it."""
    message: str = "scripted failure"
    held: asyncio.Event = field(default_factory=asyncio.Event, init=False, repr=False)
    """Set on reaching `hold_at`."""
    released: asyncio.Event = field(default_factory=asyncio.Event, init=False, repr=False)

    def release(self) -> None:
        self.released.set()


@dataclass(eq=False)
class Received:
    """A request, as the worker saw it."""

    id: str
    ids: list[int] = field(repr=False)
    text: str
    """The prompt, decoded with its special tokens."""
    sampling: Sampling
    grammar: Grammar | None
    headers: dict[str, str]
    cached_tokens: int = 0
    output: list[int] = field(default_factory=list, repr=False)
    """The tokens sent so far."""
    finish: Literal["stop", "length", "error"] | None = None
    cancelled: bool = False
    """The caller hung up before the last token. Wait for `ended` before reading this."""
    ended: asyncio.Event = field(default_factory=asyncio.Event, repr=False)


class Failure(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


class Script(ABC):
    """The engine behind a scripted server. A subclass adds the protocol."""

    scheme: str

    def __init__(
        self,
        model: Path | str,
        *replies: Reply | str,
        respond: Callable[[Received], Reply | str] | None = None,
        name: str = "scripted",
        context_length: int | None = None,
        port: int = 0,
    ) -> None:
        """`model` is a tokenizer's folder. `respond` answers whenever no reply is queued."""
        self.model = Path(model)
        self.respond = respond
        self.name = name
        self.port = port
        self.healthy = True
        self.requests: list[Received] = []
        """The latest 10,000 requests, oldest first."""
        self.active = 0
        self._replies = deque(replies)
        self._blocks: set[int] = set()
        self._arrival = asyncio.Event()
        tokenizer: Any = Tokenizer.from_file(str(self.model / "tokenizer.json"))
        # tokenizers 1.0 encodes only once compiled; earlier versions have no such step.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        self.vocab_size: int = self._tokenizer.get_vocab_size()
        self.generation = self._read("generation_config.json")
        self.context_length: int = context_length or self._read("config.json").get(
            "max_position_embeddings", 32768
        )
        eos = self.generation.get("eos_token_id")
        if eos is None:
            token = self._read("tokenizer_config.json")["eos_token"]
            eos = self.encode(token["content"] if isinstance(token, dict) else token)
        self.eos_ids: list[int] = [eos] if isinstance(eos, int) else eos

    @property
    def url(self) -> str:
        return f"{self.scheme}://127.0.0.1:{self.port}"

    def queue(self, *replies: Reply | str) -> None:
        self._replies.extend(replies)

    async def received(self, count: int = 1) -> Received:
        """Wait until `count` requests have arrived, and return the last of those."""
        while len(self.requests) < count:
            self._arrival.clear()
            await self._arrival.wait()
        return self.requests[count - 1]

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    @abstractmethod
    async def start(self) -> None:
        """Listen, on the same port as before if there was one."""

    @abstractmethod
    async def stop(self) -> None:
        """Stop at once, breaking the streams under way."""

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    def request(
        self,
        id: str,
        ids: Iterable[int],
        sampling: Sampling,
        grammar: Grammar | None,
        headers: Iterable[tuple[str, str]],
    ) -> Received:
        prompt = list(ids)
        return Received(id, prompt, self.decode(prompt), sampling, grammar, dict(headers))

    @contextmanager
    def serving(self, request: Received) -> Iterator[AsyncIterator[list[int]]]:
        """Record a request and give its chunks. Refusals and breaks raise `Failure`."""
        self.requests.append(request)
        del self.requests[:-_HISTORY]
        self._arrival.set()
        self.active += 1
        try:
            yield self._play(request, self._accept(request))
        except Failure:
            request.finish = "error"
            raise
        finally:
            self.active -= 1
            request.cancelled = request.finish is None
            self._cache(request.ids + request.output)
            request.ended.set()

    def _accept(self, request: Received) -> Reply:
        if not 0 < len(request.ids) < self.context_length:
            raise Failure(400, f"the prompt must have 1 to {self.context_length - 1} tokens")
        if max(request.ids) >= self.vocab_size:
            raise Failure(400, f"token id {max(request.ids)} is out of vocabulary")
        if request.sampling.max_tokens == 0:
            raise Failure(400, "max_tokens must be at least 1")
        if self._replies:
            reply = self._replies.popleft()
        elif self.respond:
            reply = self.respond(request)
        else:
            raise Failure(400, "the scripted worker has no reply left")
        reply = Reply(reply) if isinstance(reply, str) else reply
        if reply.refuse:
            raise Failure(reply.refuse, reply.message)
        # An engine always computes the prompt's last token.
        request.cached_tokens = self._cache(request.ids[:-1])
        return reply

    async def _play(self, request: Received, reply: Reply) -> AsyncIterator[list[int]]:
        ids, finish = self._output(request, reply)
        hold, fail = self._place(reply, reply.hold_at), self._place(reply, reply.break_at)
        at = 0
        while request.finish is None:
            if at == hold:
                reply.held.set()
                await reply.released.wait()
            if at == fail:
                raise Failure(500, reply.message)
            await asyncio.sleep(reply.pace)
            pauses = [place for place in (hold, fail) if place > at]
            end = min(at + reply.per_chunk, len(ids), *pauses)
            request.output += ids[at:end]
            if end == len(ids) and end not in pauses:
                request.finish = finish
            yield ids[at:end]
            at = end

    def _output(
        self, request: Received, reply: Reply
    ) -> tuple[list[int], Literal["stop", "length"]]:
        sampling = request.sampling
        ids = self.encode(reply.text) if reply.ids is None else list(reply.ids)
        ids += self.eos_ids[:1] if reply.eos else []
        stops = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.eos_ids)}
        room = self.context_length - len(request.ids)
        limit = min(room, sampling.max_tokens or room)
        for at, token in enumerate(ids[:limit]):
            if token in stops:
                return ids[: at + 1], "stop"
        return ids[:limit], "length" if len(ids) >= limit else "stop"

    def _place(self, reply: Reply, place: int | str | None) -> int:
        if isinstance(place, str):
            return len(self.encode(reply.text[: reply.text.index(place) + len(place)]))
        return -1 if place is None else place

    def _cache(self, ids: list[int]) -> int:
        """Remember the whole blocks of `ids`, and count the leading tokens already known."""
        if len(self._blocks) > _CACHED_BLOCKS:
            self._blocks.clear()
        known = key = 0
        for end in range(_BLOCK, len(ids) + 1, _BLOCK):
            key = hash((key, *ids[end - _BLOCK : end]))
            if key in self._blocks:
                known = end
            self._blocks.add(key)
        return known

    def _read(self, name: str) -> dict[str, Any]:
        path = self.model / name
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def read_sampling(values: Mapping[str, Any], **renamed: str) -> Sampling:
    """The parameters among a request's fields. `renamed` maps an engine's names to ours."""
    values = {renamed.get(name, name): value for name, value in values.items()}
    known = {name: values[name] for name in Sampling.__dataclass_fields__ if name in values}
    biases = dict(known.get("logit_bias") or {})
    known["logit_bias"] = {int(token): bias for token, bias in biases.items()} or None
    for name in ("stop", "stop_token_ids"):
        known[name] = tuple(known.get(name, ()))
    return Sampling(**known)


def alternatives(token: int, count: int) -> list[tuple[int, float]]:
    """The scripted odds: the chosen token at -0.5, then the lowest other ids, each 1 less."""
    others = (other for other in range(ord("a"), ord("a") + count + 1) if other != token)
    return [(each, -0.5 - rank) for rank, each in enumerate([token, *others][:count])]
