"""What every token-level adapter is made of: a transport, and a decoder for its messages.

Versions and gateways leave routes out. So what a worker does not serve about itself counts as
unstated, and a health check takes the first of several routes that exists.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, ClassVar, Generic, Protocol, TypeAlias, TypeVar

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

from proxy.config.models import ModelSettings
from proxy.core.errors import InvalidRequest, ProxyError, WorkerFailed
from proxy.core.request import Json, Serving
from proxy.workers.adapter import Adapter, Chunk, Job
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import HttpTransport
from proxy.workers.transport.rpc import GrpcTransport

Transport = TypeVar("Transport", GrpcTransport, HttpTransport)
Decode: TypeAlias = Callable[[bytes], Chunk | None]
"""Reads one message of a generation. None means that it held nothing new."""
Judge: TypeAlias = Callable[[WorkerFailed], InvalidRequest | None]
_MAX_MERGED = 64
_SCORED = 8
"""A token with logprobs counts as so many."""
TEXT_ONLY = "this model is served as text only"


class Messages(Protocol):
    @property
    def waiting(self) -> object:
        """True if a message has already arrived. None if that cannot be known."""

    async def read(self) -> bytes | None:
        """The next message, or None once the stream has ended well."""

    async def rest(self, seconds: float) -> None:
        """While none waits: let messages gather for this long, or until the stream ends."""

    async def drain(self) -> None:
        """No more is wanted: let go of the stream in the way that costs least."""

    def cancel(self) -> None: ...


class Engine(Adapter, Generic[Transport]):
    def __init__(self, transport: Transport, settings: ModelSettings) -> None:
        self._transport: Transport = transport
        self._settings = settings
        self._served_name = settings.served_name

    @property
    def transport(self) -> Transport:
        return self._transport

    @property
    def dropped(self) -> bool | None:
        return self._transport.dropped

    async def aclose(self) -> None:
        await self._transport.aclose()

    def serving_fields(self, serving: Serving) -> Json:
        """What says `serving` in a JSON body."""
        given = {"model": serving.adapter, "priority": serving.priority, "cache_salt": serving.salt}
        return {key: value for key, value in given.items() if value is not None}

    async def _relist(self, listing: Callable[[], Awaitable[Collection[str]]]) -> None:
        """Adapters are loaded while a worker runs. A failure to list them is no outage."""
        if self._settings.serve_adapters:
            with suppress(ProxyError):
                self.loras = await listing()

    def _adapter(self, names: Iterable[str | None], adapters: Collection[str] = ()) -> str | None:
        """`served_name`, if it is one of the worker's LoRA `adapters`. Raises unless it is that, or
        one of the model's `names`: the worker would answer any name with its base model."""
        name = self._settings.served_name
        if name in adapters:
            return name
        known: list[str] = [each for each in names if each]
        if name and known and name not in [*known, *(PurePath(each).name for each in known)]:
            served = ", ".join(dict.fromkeys([*known, *adapters]))
            raise WorkerFailed(f"The worker serves {served}, not {name!r}; check served_name.")
        return None


class HttpEngine(Engine[HttpTransport]):
    _spelling: ClassVar[Json] = {}
    """What its `/detokenize` needs to show special tokens."""
    _refused: tuple[Sequence[int], ...] = ()

    @property
    def dropped(self) -> bool | None:
        """An open connection proves little, since it may lead only as far as a gateway."""
        return None if self._transport.connected else True

    async def spell(self, ids: Sequence[int]) -> str | None:
        if ids in self._refused:
            return None
        name = self._served_name
        body = {"tokens": ids, **self._spelling, **({"model": name} if name else {})}
        try:
            match await self._transport.post("/detokenize", body):
                case {"prompt": str(text)} | {"text": str(text)} | {"content": str(text)}:
                    return text
        except (InvalidRequest, WorkerFailed):
            pass
        except ProxyError:
            await self.check()  # A worker that is going down must not pass for lack of evidence.
            return None
        # Asking again at each health check would only fill the worker's log.
        self._refused = (*self._refused[-2:], ids)
        return None


class GrpcEngine(Engine[GrpcTransport]):
    service: ClassVar[str]
    """The service that has its `GetModelInfo`."""

    async def _ask(self, *methods: str, answer: Any = Empty) -> Any:
        """The `answer` of the first of `methods` that the worker serves."""
        for method in methods[:-1]:
            with suppress(NoSuchRoute):
                return await self._ask(method, answer=answer)
        return await self._transport.call(f"/{self.service}/{methods[-1]}", answer)

    async def _stated(self, answer: Any, method: str) -> Any:
        """The `answer` of `method`, or an empty one if the worker does not serve it."""
        with suppress(NoSuchRoute):
            return await self._ask(method, answer=answer)
        return answer()

    async def _serving(self, service: str, *others: str) -> None:
        """Ask gRPC's standard health service, or else the first of `others` that is served."""
        try:
            await self._transport.check(service)
        except NoSuchRoute:
            await self._ask(*others)


@dataclass(slots=True)
class DecodedChunks:
    """One generation, as `Chunks`. Messages that are already waiting become one chunk, so a proxy
    that falls behind pays less for each token and catches up."""

    _messages: Messages
    _decode: Decode
    _failure: ProxyError | None = None
    _unbroken: int = 0
    """Tokens of a backlog that were read since other streams last had a turn."""

    async def read(self) -> Chunk:
        if self._failure:
            raise self._failure
        if self._unbroken >= _MAX_MERGED:
            self._unbroken = 0
            await asyncio.sleep(0)
        messages, whole = self._messages, None
        while whole is None or (messages.waiting and self._unbroken < _MAX_MERGED):
            try:
                if (message := await messages.read()) is None:
                    raise WorkerFailed("The worker's stream ended before its output did.")
                chunk = self._decode(message)
            except (DecodeError, ValueError, ProxyError) as error:
                invalid = WorkerFailed("The worker sent a message that is not valid.")
                self._failure = error if isinstance(error, ProxyError) else invalid
                if whole is None:
                    raise self._failure from None
                break  # What came before the failure is still delivered.
            if chunk is not None:
                if whole is None and not (messages.waiting or chunk.finish):
                    self._unbroken = 0
                    return chunk  # The proxy keeps up.
                size = len(chunk.ids) + _SCORED * len(chunk.logprobs)
                self._unbroken = self._unbroken + size if messages.waiting else 0
                whole = chunk if whole is None else _joined(whole, chunk)
                if chunk.finish:
                    await messages.drain()
                # Text is matched to its token count chunk by chunk, so it is never merged.
                if chunk.finish or chunk.text is not None:
                    break
        assert whole
        return whole

    def caught_up(self) -> bool:
        waiting = self._messages.waiting
        return not (waiting is None or waiting or self._failure)

    def rest(self, seconds: float) -> Awaitable[None]:
        return self._messages.rest(seconds)

    def cancel(self) -> None:
        self._messages.cancel()


class Rejudged(DecodedChunks):
    """For an engine that reports the faults of a request as its own, which would cost it its place
    in the pool. `judge` gives the right error for one that comes before the first token."""

    __slots__ = ("_judge",)

    def __init__(self, messages: Messages, decode: Decode, judge: Judge) -> None:
        super().__init__(messages, decode)
        self._judge: Judge | None = judge

    async def read(self) -> Chunk:
        judge, self._judge = self._judge, None
        try:
            return await super().read()
        except WorkerFailed as error:
            raise (judge and judge(error)) or error from None


def counting(job: Job, decode: Decode, count: Callable[[bytes], int]) -> Decode:
    """If the prompt has images, add its length, which `count` reads in an early message."""
    if not job.prompt.images:
        return decode
    total = 0

    def counted(data: bytes) -> Chunk | None:
        nonlocal total
        chunk = decode(data)
        if not total and data != b"[DONE]":
            total = count(data)
        if chunk:
            chunk.prompt_tokens = total
        return chunk

    return counted


def _joined(first: Chunk, second: Chunk) -> Chunk:
    second.ids = [*first.ids, *second.ids]
    if first.logprobs:
        second.logprobs = [*first.logprobs, *second.logprobs]
    second.cached_tokens = second.cached_tokens or first.cached_tokens
    return second


class Card(msgspec.Struct):
    """An entry of `/v1/models`, with the fields that engines add."""

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


class _Listing(msgspec.Struct):
    data: list[Card] | None = None


Shape = TypeVar("Shape")


async def stated(transport: HttpTransport, shape: type[Shape], *paths: str) -> Shape:
    """The document at the first of `paths` that exists, or an empty one."""
    try:
        return msgspec.convert(await transport.get(*paths), shape)
    except NoSuchRoute:
        return shape()
    except msgspec.ValidationError as error:
        raise WorkerFailed(f"The worker's {paths[0]} does not fit its protocol: {error}") from None


async def cards(transport: HttpTransport) -> list[Card]:
    return (await stated(transport, _Listing, "/v1/models")).data or []
