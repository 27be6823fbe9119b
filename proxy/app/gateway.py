"""Everything behind the HTTP APIs: the models, the middleware and the store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import structlog

from proxy.app.catalog import Catalog
from proxy.app.plugins import Plugins
from proxy.app.served import ServedModel
from proxy.config.models import UNNAMED, ModelSettings
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError, UnknownModel
from proxy.core.request import Request
from proxy.core.stream import Stream, usage_of
from proxy.formats import Registry
from proxy.store import open_store

log = structlog.get_logger(__name__)


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Check all that needs no network. Raises `ConfigError`."""
        self.settings = settings
        self.store = open_store(settings.store)
        self.plugins = Plugins(settings, self.store)
        self.generate = self.plugins.loaded.routing(self._route)
        self._registry = Registry(settings.formats)
        # The unnamed model goes last, so that the name it learns cannot hide another.
        ordered = sorted(settings.models, key=lambda model: model.name == UNNAMED)
        self.models = [self._served(model) for model in ordered]
        self.catalog = Catalog(self.models[-1], self._open)
        self._tasks: list[asyncio.Task[None]] = []
        self.failure: asyncio.Future[ConfigError] = asyncio.get_running_loop().create_future()
        """Set when workers have come up and no model could be served."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load what is local, start the middleware, and look for workers in the background."""
        async with self.closing() as stack:
            for model in self.models:
                await model.prepare()
            for model in self.models:
                model.pool.start()
            self._tasks += [asyncio.create_task(self._connect(model)) for model in self.models]
            try:
                await self.plugins.start(stack)
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.wait(self._tasks)

    def closing(self) -> AsyncExitStack:
        stack = AsyncExitStack()
        stack.push_async_callback(self.store.aclose)
        for model in self.models:
            stack.push_async_callback(model.pool.aclose)
        stack.push_async_callback(self.catalog.aclose)
        return stack

    def _served(self, settings: ModelSettings) -> ServedModel:
        flush_interval = self.settings.server.flush_interval
        return ServedModel(settings, flush_interval, self.plugins, self._registry)

    def _open(self, settings: ModelSettings) -> ServedModel:
        model = self._served(settings)
        model.patience = 30  # Its server is up, but may have to load it.
        model.pool.start()
        self._tasks.append(asyncio.create_task(self._connect(model, prepared=False)))
        return model

    async def _connect(self, model: ServedModel, prepared: bool = True) -> None:
        try:
            if not prepared:
                await model.prepare()
            await model.connect()
        except Exception as error:
            if not isinstance(error, ConfigError):
                log.exception("model failed to load", model=model.settings.name)
                model.error = f"model {model.settings.name!r} failed to load"
            # One model's fault does not take down the others.
            if all(other.error for other in self.models):
                self.failure.set_result(ConfigError(model.error))
            else:
                log.error("model cannot be served", model=model.settings.name, cause=model.error)

    def names(self) -> list[str]:
        own = [name for model in self.models if not model.undecided for name in model.names]
        return list(dict.fromkeys([*own, *self.catalog.offered.values()]))

    def only_model(self) -> str | None:
        """The model's name, if there is just one. Its aliases do not count."""
        own = [model for model in self.models if not model.undecided]
        listed = set(self.catalog.offered.values()).difference(*(model.names for model in own))
        names = [*(model.names[0] for model in own), *listed]
        return names[0] if len(names) == 1 else None

    def find(self, name: str) -> ServedModel:
        for model in self.models:
            if model.answers_to(name):
                return model
        if (listed := self.catalog.offered.get(name)) is None:
            raise UnknownModel(name, self.names())
        known = (model for model in self.models if listed in model.names)
        return next(known, None) or self.catalog.open(listed)

    async def count_tokens(self, request: Request) -> int:
        return (await usage_of(await self.generate(replace(request, purpose="count")))).prompt

    def _route(self, request: Request) -> Awaitable[Stream]:
        model = self.find(request.model)
        guessed = request.model not in model.names and model.answers_to(request.model)
        return self._route_later(model, request) if guessed else model.generate(request)

    async def _route_later(self, unnamed: ServedModel, request: Request) -> Stream:
        """Which names the workers have is not known until one is up."""
        await unnamed.settle()
        return await self.find(request.model).generate(request)
