"""A plain client of Chat Completions. It mends nothing, so it sees what an agent would.

The key goes into one header, and is taken out of every error.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import httpx2
import msgspec
from msgspec import Struct

from proxy.config.server import is_loopback
from proxy.core.request import Json

_MAX_BYTES = 64 << 20
_MAX_CAUSE = 300


class Failed(Exception):
    """No reply came, or none that can be read."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    index: int | None = None
    function: _Function | None = None


class _Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    completion_tokens: int | None = None


class _Card(Struct):
    id: str


class _Error(Struct):
    message: str = "an error with no message"


class _Body(Struct):
    """A reply, a chunk of one, a list of models or an error."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    data: list[_Card] | None = None
    error: _Error | str | None = None


@dataclass(slots=True)
class Completion:
    content: str = ""
    reasoning: str = ""
    calls: dict[int, tuple[str, str]] = field(default_factory=dict)
    """Names and arguments, by index."""
    finish: str | None = None
    tokens: int | None = None

    def add(self, body: _Body) -> None:
        if body.usage:
            self.tokens = body.usage.completion_tokens
        for choice in body.choices or ():
            self.finish = choice.finish_reason or self.finish
            part = choice.delta or choice.message or _Message()
            self.content += part.content or ""
            self.reasoning += part.reasoning_content or part.reasoning or ""
            for place, call in enumerate(part.tool_calls or ()):
                index = call.index if choice.delta and call.index is not None else place
                name, arguments = self.calls.get(index, ("", ""))
                more = call.function or _Function()
                self.calls[index] = name + (more.name or ""), arguments + (more.arguments or "")


class Client:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        """`url` ends in the API's version."""
        self._key = key
        self._timeout = timeout
        self._http = httpx2.AsyncClient(
            base_url=url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=None,
            limits=httpx2.Limits(max_connections=None),
            trust_env=not is_loopback(httpx2.URL(url).host),
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def models(self) -> list[str]:
        async with self._exchange("GET", "models") as response:
            return [card.id for card in _decode(await _read(response)).data or ()]

    async def chat(self, body: Json, stream: bool = False) -> Completion:
        reply = Completion()
        if stream:
            body = body | {"stream": True, "stream_options": {"include_usage": True}}
        async with self._exchange("POST", "chat/completions", body) as response:
            if stream:
                async for event in httpx2.EventSource(response):
                    _bound(response.num_bytes_downloaded)
                    if event.data == "[DONE]":
                        break
                    if event.data:
                        reply.add(_decode(event.data))
            else:
                reply.add(_decode(await _read(response)))
        if reply.finish is None:
            raise Failed("the reply ended without a finish_reason")
        return reply

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: Json | None = None
    ) -> AsyncIterator[httpx2.Response]:
        status = None
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._http.stream(method, path, json=body) as response,
            ):
                if not response.is_success:
                    status = response.status_code
                    if status == 401:  # Its message may quote a part of the key.
                        raise Failed("the key is missing or wrong; see key_env")
                    page = await _read(response)
                    with suppress(ValueError):
                        _decode(page)
                    raise Failed(page.decode(errors="replace"))
                yield response
        except TimeoutError:
            raise Failed(f"no whole reply within {self._timeout:g} s; see --timeout") from None
        except (Failed, httpx2.HTTPError, ValueError, RecursionError) as error:
            cause = f"HTTP {status}: {error}" if status else str(error) or type(error).__name__
            cause = cause.replace(self._key, "***") if self._key else cause
            raise Failed(cause[:_MAX_CAUSE], status) from None


def _decode(text: bytes | str) -> _Body:
    body = msgspec.json.decode(text, type=_Body)
    if error := body.error:
        raise Failed(error if isinstance(error, str) else error.message)
    return body


async def _read(response: httpx2.Response) -> bytes:
    page = bytearray()
    async for piece in response.aiter_bytes():
        page += piece
        _bound(len(page))
    return bytes(page)


def _bound(size: int) -> None:
    if size > _MAX_BYTES:
        raise Failed(f"the reply is larger than {_MAX_BYTES >> 20} MiB")
