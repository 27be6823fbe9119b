"""What every token-level adapter is made of: a transport, and a decoder for its messages."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import msgspec
from google.protobuf.message import DecodeError

from proxy.config.models import ModelSettings
from proxy.core.errors import ProxyError, WorkerFailed
from proxy.workers.adapter import Chunk
from proxy.workers.engines.http import HttpTransport
from proxy.workers.engines.rpc import GrpcTransport

Transport = TypeVar("Transport", GrpcTransport, HttpTransport)
Decode: TypeAlias = Callable[[bytes], Chunk | None]
"""Reads one message of a generation. None means that it held nothing new."""
_MAX_MERGED = 64


class Messages(Protocol):
    @property
    def waiting(self) -> object:
        """True if a message has already arrived."""

    async def read(self) -> bytes | None:
        """The next message, or None once the stream has ended well."""

    async def drain(self) -> None:
        """No more is wanted: let go of the stream in the way that costs least."""

    def cancel(self) -> None: ...


class Engine(Generic[Transport]):
    def __init__(self, transport: Transport, settings: ModelSettings) -> None:
        self._transport: Transport = transport
        self._settings = settings

    async def fetch_tokenizer(self, folder: Path) -> bool:
        return False

    async def aclose(self) -> None:
        await self._transport.aclose()


class Decoded:
    """One generation, as `Chunks`. Messages that are already waiting become one chunk, so a proxy
    that falls behind pays less for each token and catches up."""

    __slots__ = ("_decode", "_failure", "_messages")

    def __init__(self, messages: Messages, decode: Decode) -> None:
        self._messages = messages
        self._decode = decode
        self._failure: ProxyError | None = None

    async def read(self) -> Chunk:
        if self._failure:
            raise self._failure
        messages, whole = self._messages, None
        while whole is None or (messages.waiting and len(whole.ids) < _MAX_MERGED):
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
                whole = chunk if whole is None else _joined(whole, chunk)
                if chunk.finish:
                    await messages.drain()
                # Text is matched to its token count chunk by chunk, so it is never merged.
                if chunk.finish or chunk.text is not None:
                    break
        assert whole
        return whole

    def cancel(self) -> None:
        self._messages.cancel()


def _joined(first: Chunk, second: Chunk) -> Chunk:
    second.ids = [*first.ids, *second.ids]
    if first.logprobs:
        second.logprobs = [*first.logprobs, *second.logprobs]
    second.cached_tokens = second.cached_tokens or first.cached_tokens
    return second


class Card(msgspec.Struct):
    """An entry of `/v1/models`, with the fields that engines add."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None


class _Listing(msgspec.Struct):
    data: list[Card] | None


Shape = TypeVar("Shape")


async def get(transport: HttpTransport, path: str, shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(await transport.get(path), shape)
    except msgspec.ValidationError as error:
        raise WorkerFailed(f"The worker's {path} is not what its protocol has: {error}") from None


async def cards(transport: HttpTransport) -> list[Card]:
    return (await get(transport, "/v1/models", _Listing)).data or []
