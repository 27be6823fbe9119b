"""One configured model, from waiting for its workers to serving.

What can be loaded without a worker is loaded before the server listens, so that a fault in it stops
the start. The rest waits for the first worker.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, get_args

import structlog

from proxy.app.launch import (
    Gap,
    assumed,
    backend_gap,
    changes_prompts,
    load_following,
    with_backend,
)
from proxy.app.plugins import Plugins
from proxy.backends import Backend
from proxy.backends.chat.backend import ChatBackend
from proxy.backends.tokens.backend import TokenBackend
from proxy.config.models import UNNAMED, ModelSettings
from proxy.context import ModelFacts
from proxy.core.errors import ConfigError, ProxyError, Unavailable, UnknownModel
from proxy.core.request import GrammarKind, Request, Serving
from proxy.core.stream import Next, Stream
from proxy.formats import Formats, Registry
from proxy.model import Model, load_model
from proxy.schema.validation import first_fit
from proxy.workers import Pool
from proxy.workers.adapter import WorkerInfo

log = structlog.get_logger(__name__)

_ALL = frozenset(get_args(GrammarKind))


class ServedModel:
    def __init__(
        self, settings: ModelSettings, pool: Pool, plugins: Plugins, registry: Registry
    ) -> None:
        self.pool = pool
        self.model: Model | None = None
        self.backend: Backend | None = None
        self.template_gap: Gap | None = None
        self.undecided = False
        """Its workers offer several models, and it stands for none of them."""
        self.patience = 1
        """The seconds for which a request waits for the first worker."""
        self._learned: str | None = None
        self._registry = registry
        self._named = _named_formats(settings, registry)
        self._join(settings, plugins)

    def again(self, settings: ModelSettings, plugins: Plugins) -> Self:
        """The same model after a reload, with its pool, its backend and so its caches."""
        twin = copy(self)
        if not (self.backend or settings.tokenizer):  # Its files came from a worker, and are gone.
            twin.model = None
        twin._join(settings, plugins)
        return twin

    def _join(self, settings: ModelSettings, plugins: Plugins) -> None:
        """Set all that belongs to one configuration."""
        self.settings = settings
        self.names = [
            *dict.fromkeys(filter(None, (self._learned, settings.name, *settings.aliases)))
        ]
        self.error: str | None = None
        self._plugins = plugins
        self._chain: Next | None = None
        self._settled = asyncio.Event()
        # Settings that no worker could serve are refused now, not when one comes up.
        chat = settings.protocol == "chat"
        facts = ModelFacts(settings, self._named or Formats(), chat, settings.context_length, _ALL)
        plugins.announce(self.backend.facts if self.backend else facts, self.names)

    @property
    def ready(self) -> bool:
        return (self._chain is not None or self.undecided) and self.pool.ready

    @property
    def formats(self) -> Formats | None:
        return self.model.formats if self.model else self._named

    @property
    def _loaded(self) -> bool:
        return bool(self.model or self.backend)

    def answers_to(self, name: str) -> bool:
        return name in self.names or (self.settings.name == UNNAMED and not self._settled.is_set())

    async def prepare(self) -> None:
        if self.settings.tokenizer and self.settings.protocol != "chat" and not self._loaded:
            await self._load(self.settings.tokenizer)

    async def connect(self) -> None:
        """Wait for a worker and build the chains. Raises `ConfigError` if they cannot be built."""
        try:
            if new := not (self.backend or self.undecided):
                info = await self.pool.info()
                self.undecided = info.model is None and bool(self.pool.offered)
                # A chat upstream needs no model's files, and may have a default model of its own.
                if info.chat or not self.undecided:
                    self.backend = await self._backend()
            if (backend := self.backend) is None:
                return
            self._plugins.announce(backend.facts, self.names)
            self._chain = self._plugins.loaded.chain(backend, backend)
        except ConfigError as error:
            self.error = str(error)
            raise
        finally:
            self._settled.set()
        if new:
            log.info("model ready", model=self.settings.name, protocol=backend.protocol)

    def without_workers(self, stand_in: Next) -> Next:
        """The chain above `stand_in`, for workers that can do everything. It needs `model`."""
        assert self.model
        info = WorkerInfo(self.settings.protocol, grammars=_ALL, blind=None)
        backend = TokenBackend(self.pool, self.model, info, self.settings)
        self._plugins.announce(backend.facts, self.names)
        return self._plugins.loaded.chain(backend, stand_in)

    async def _backend(self) -> Backend:
        """The first worker that is up decides which backend the model has."""
        prepared = self.model
        while not (info := await self.pool.info()).chat and self.model is None:
            try:
                await self._load_from_worker(info)
            except ProxyError as error:
                log.warning("tokenizer not fetched", model=self.settings.name, cause=error.message)
                await asyncio.sleep(2)
        if self.settings.name == UNNAMED and info.model not in (None, *self.names):
            self._learned = str(info.model)
            self.names.insert(0, self._learned)
        if info.chat or self.model is None:
            self.model = None
            return ChatBackend(self.pool, self._named, info, self.settings)
        await self.pool.expect(self.model)
        if self.pool.ready:  # The worker that came up first may be out by now.
            info = await self.pool.info()
        unchecked = info.sample and (self.settings.tokenizer or "").lower().endswith(".gguf")
        if prepared and (unchecked or changes_prompts(self.settings, info.launch)):
            await self._load(prepared.source, info)
        settings, info = with_backend(self.settings, info)
        for gap in filter(None, (self.template_gap, backend_gap(settings, info.launch))):
            log.warning("worker not followed", model=settings.name, cause=gap.what, fix=gap.advice)
        if keys := assumed(settings, info.launch):
            log.info("worker's flags unknown", model=settings.name, defaults_used_for=keys)
        return TokenBackend(self.pool, self.model, info, settings)

    async def _load_from_worker(self, info: WorkerInfo) -> None:
        with TemporaryDirectory(prefix="proxy-tokenizer-") as parent:
            # A folder's name is evidence of the model's formats.
            folder = Path(parent, Path(info.tokenizer or "").name[:60].strip(". ") or "model")
            await asyncio.to_thread(folder.mkdir)
            if await self.pool.fetch_tokenizer(folder):
                try:
                    return await self._load(str(folder), info)
                except ConfigError:
                    # What is sent may lack the very file that holds the vocabulary.
                    if not info.tokenizer or info.sample or (folder / "tokenizer.json").exists():
                        raise
        advice = f"model {self.settings.name!r}: set tokenizer to a hub id or a folder"
        if info.tokenizer is None:
            raise ConfigError(f'{advice}, since its workers offer none, or protocol to "chat"')
        try:
            await self._load(info.tokenizer, info)
        except ConfigError as error:
            raise ConfigError(f"{advice}. The one that its workers name failed: {error}") from None

    async def _load(self, source: str, info: WorkerInfo | None = None) -> None:
        info = info or WorkerInfo(self.settings.protocol)
        name = self.settings.served_name or info.model
        self.model, self.template_gap = await asyncio.to_thread(
            load_following,
            self.settings.model_copy(update={"served_name": name}),
            info.launch,
            lambda settings: load_model(settings, source, self._registry, info.sample),
        )

    def generate(self, request: Request) -> Awaitable[Stream]:
        if request.model != self.settings.name:
            serving = self.serving(request.model, request.serving)
            request = replace(request, model=self.settings.name, serving=serving)
        return (self._chain or self._generate_later)(request)

    def serving(self, name: str, asked: Serving) -> Serving:
        """With the adapter that `name` stands for, if it does."""
        is_adapter = name in self.pool.loras and name not in self.names
        return replace(asked, adapter=name) if is_adapter else asked

    async def settle(self) -> None:
        """A request that arrives during the start waits a moment, and longer for a tokenizer."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), 30 if self.pool.ready else self.patience)
        if self._chain is None and not self.undecided:
            why = "is misconfigured; see the proxy's log" if self.error else "has no worker up yet"
            raise Unavailable(f"The model {self.settings.name!r} {why}.", code="model_not_ready")

    async def _generate_later(self, request: Request) -> Stream:
        await self.settle()
        if self._chain is None:
            raise UnknownModel(self.settings.name, sorted({*self.pool.offered.values()}))
        return await self._chain(request)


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
