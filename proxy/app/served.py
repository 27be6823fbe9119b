"""One configured model, from waiting for its workers to serving.

What can be loaded without a worker is loaded before the server listens, so that a fault in it stops
the start. The rest waits for the first worker.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import structlog

from proxy.app.chain import chain
from proxy.app.wiring import Shared, Wiring, replay
from proxy.backends.chat.backend import ChatBackend
from proxy.backends.tokens.backend import TokenBackend
from proxy.config.models import UNNAMED, ModelSettings
from proxy.core.errors import ConfigError, ProxyError, Unavailable
from proxy.core.events import Finish, Usage
from proxy.core.request import GrammarKind, Request
from proxy.core.stream import Next, Stream
from proxy.formats import Formats, Registry
from proxy.model import Model, load_model
from proxy.schema.validation import first_fit
from proxy.workers import Pool
from proxy.workers.adapter import WorkerInfo

log = structlog.get_logger(__name__)


class ServedModel:
    def __init__(self, settings: ModelSettings, shared: Shared, registry: Registry) -> None:
        self.settings = settings
        self.names = [settings.name, *settings.aliases]
        self.pool = Pool(settings, shared.settings.server.flush_interval)
        self.model: Model | None = None
        self.formats = _named_formats(settings, registry)
        self.error: str | None = None
        self._shared = shared
        self._registry = registry
        self._wiring: Wiring | None = None
        self._settled = asyncio.Event()
        # Settings that no worker could serve are refused now, not when one comes up.
        self.wire()

    @property
    def ready(self) -> bool:
        return self._wiring is not None and self.pool.ready

    def answers_to(self, name: str) -> bool:
        return name in self.names or (self.settings.name == UNNAMED and not self._settled.is_set())

    def wire(self, info: WorkerInfo | None = None) -> Wiring:
        """The links for these workers, or for ones that can do everything."""
        protocol, kinds = self.settings.protocol, frozenset(get_args(GrammarKind))
        info = info or WorkerInfo(protocol, grammars=kinds, chat=protocol == "chat")
        return Wiring(
            self._shared, self.settings, info, None if info.chat else self.model, self.formats
        )

    async def prepare(self) -> None:
        if self.settings.tokenizer and self.settings.protocol != "chat":
            await self._load(self.settings.tokenizer)

    async def connect(self) -> None:
        """Wait for a worker and build the chains. Raises `ConfigError` if they cannot be built."""
        try:
            info = await self._describe()
            self._wiring = self._build(info)
            if self.settings.name == UNNAMED and info.model not in (None, *self.names):
                self.names.insert(0, str(info.model))
        except ConfigError as error:
            self.error = str(error)
            raise
        finally:
            self._settled.set()
        log.info("model ready", model=self.settings.name, protocol=info.protocol)

    async def _describe(self) -> WorkerInfo:
        while True:
            info = await self.pool.info()
            try:
                if self.model is None and not info.chat:
                    await self._load_from_worker(info)
            except ProxyError as error:
                log.warning("tokenizer not fetched", model=self.settings.name, cause=error.message)
                await asyncio.sleep(2)
            else:
                return info

    async def _load_from_worker(self, info: WorkerInfo) -> None:
        with TemporaryDirectory(prefix="proxy-tokenizer-") as folder:
            if await self.pool.fetch_tokenizer(Path(folder)):
                await self._load(folder)
                return
        advice = f"model {self.settings.name!r}: set tokenizer to a hub id or a folder"
        if info.tokenizer is None:
            raise ConfigError(f'{advice}, since its workers offer none, or protocol to "chat"')
        try:
            await self._load(info.tokenizer)
        except ConfigError as error:
            raise ConfigError(f"{advice}. The one that its workers name failed: {error}") from None

    async def _load(self, source: str) -> None:
        self.model = await asyncio.to_thread(load_model, self.settings, source, self._registry)
        self.formats = self.model.formats

    def _build(self, info: WorkerInfo) -> Wiring:
        self._workers: Next
        if info.chat:
            self.formats = _named_formats(self.settings, self._registry)
            self._workers = ChatBackend(self.pool, self.formats, info, self.settings)
        else:
            assert self.model
            self._workers = TokenBackend(self.pool, self.model, info, self.settings)
        wiring = self.wire(info)
        self._chat = chain(wiring.chat, self._workers)
        self._raw = chain(wiring.raw, self._workers)
        editors = [link for link in wiring.loop + wiring.round if link[0] != "constraints"]
        self._count = chain(editors, self._count_prompt)
        return wiring

    async def _count_prompt(self, request: Request) -> Stream:
        if request.prompt is not None:
            return replay([Finish("stop", Usage(len(request.prompt.ids)))])
        # Only a chat upstream knows its own template, and it tells by generating.
        shortest = replace(request, sampling=replace(request.sampling, max_tokens=1))
        return replay([Finish("stop", await _usage(await self._workers(shortest)))])

    async def generate(self, request: Request) -> Stream:
        if self._wiring is None:
            await self._wait()
        if request.model != self.settings.name:
            request = replace(request, model=self.settings.name)
        return await (self._chat if request.raw is None else self._raw)(request)

    async def count_tokens(self, request: Request) -> int:
        if self._wiring is None:
            await self._wait()
        return (await _usage(await self._count(replace(request, model=self.settings.name)))).prompt

    async def _wait(self) -> None:
        """A request that arrives during the start waits a moment, and longer for a tokenizer."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), 30 if self.pool.ready else 1)
        if self._wiring is None:
            why = "is misconfigured; see the proxy's log" if self.error else "has no worker up yet"
            raise Unavailable(f"The model {self.settings.name!r} {why}.", code="model_not_ready")

    async def aclose(self) -> None:
        await self.pool.aclose()
        if self._wiring:
            await self._wiring.aclose()


def _named_formats(settings: ModelSettings, registry: Registry) -> Formats | None:
    """The formats that the operator named, which is all that a chat upstream has."""
    tool, reasoning = settings.tool_format, settings.reasoning_format
    if tool == reasoning == "auto":
        return None
    return Formats(
        None if tool == "auto" else registry.tool(tool),
        None if reasoning == "auto" else registry.reasoning(reasoning),
        first_fit,
    )


async def _usage(stream: Stream) -> Usage:
    async with stream:
        finishes = [events[-1] async for events in stream if type(events[-1]) is Finish]
    assert isinstance(finishes[0], Finish)
    return finishes[0].usage
