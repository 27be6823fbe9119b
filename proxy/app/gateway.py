"""Everything behind the HTTP APIs: the models, the middleware and the store.

A gateway belongs to one configuration. A reload builds another beside it, and they share whatever
is built through `parts`. Until `take_over`, the new one changes nothing that the old one uses.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import structlog

from proxy.app.catalog import Catalog
from proxy.app.patterns import Patterns
from proxy.app.plugins import Plugins
from proxy.app.served import ServedModel
from proxy.config.models import UNNAMED, ModelSettings
from proxy.config.parts import Parts, without
from proxy.config.settings import Settings
from proxy.context import ModelFacts
from proxy.core.errors import ConfigError, UnknownModel
from proxy.core.request import Caller, Request
from proxy.core.stream import Stream, usage_of
from proxy.formats import Registry
from proxy.store import Store, open_store
from proxy.telemetry.account import account
from proxy.workers import Pool

if TYPE_CHECKING:
    from proxy.callers import Callers

log = structlog.get_logger(__name__)

_LOAD_SECONDS = 120


class Gateway:
    def __init__(
        self, settings: Settings, parts: Parts | None = None, previous: Gateway | None = None
    ) -> None:
        """Check all that needs no network. Raises `ConfigError`."""
        self.settings = settings
        self.parts = parts = parts or Parts()
        store, formats = settings.store, settings.formats
        self.store = parts.keep("store", partial(open_store, store), store, Store.aclose)
        self.callers: Callers | None = None
        if settings.callers:
            from proxy import callers

            self.callers = callers.Callers(settings, self.store, parts)
        meter = self.callers.meter if self.callers else None
        self.plugins = Plugins(settings, self.store, parts, meter)
        self.generate = self.plugins.loaded.routing(self._route)
        self._registry = parts.keep("formats", partial(Registry, formats), formats)
        self._inherited = {model.pool: model for model in previous.opened} if previous else {}
        self._first = previous is None
        self._tasks: dict[ServedModel, asyncio.Task[None]] = {}
        # The unnamed model goes last, so that the name it learns cannot hide another.
        ordered = sorted(settings.models, key=lambda model: model.name == UNNAMED)
        self.models = [self._served(model) for model in ordered]
        self._patterns = Patterns(self.models)
        self.catalog = Catalog(self.models[-1], self._open)
        if previous:
            self.catalog.follow(previous.catalog)
        self._inherited.clear()
        self.failure: asyncio.Future[ConfigError] = asyncio.get_running_loop().create_future()
        """Set when workers have come up and no model could be served."""

    @property
    def opened(self) -> list[ServedModel]:
        """The configured models, and those of the workers' own that have been asked for."""
        return [*self.models, *self.catalog.opened.values()]

    def pools(self, model: ServedModel) -> list[Pool]:
        """Its own, and those of its earlier configurations that still have requests."""
        return self.parts.named(("model", model.settings.name))

    def large_parts(self) -> set[object]:
        """Those that may hold much memory."""
        return {*(model.pool for model in self.opened), *self.plugins.theirs}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load what is local, start the middleware, and look for workers in the background."""
        async with self.closing() as stack:
            for model in self.models:
                await model.prepare()
            for model in self.opened:
                self._start(model)
            await self.plugins.start(stack)
            yield

    def closing(self) -> AsyncExitStack:
        stack = AsyncExitStack()
        stack.push_async_callback(self.parts.aclose)
        stack.push_async_callback(self._stop)
        return stack

    async def ready_to_replace(self, previous: Gateway) -> None:
        """Wait for the models that are new or changed. Raises `ConfigError` if one is at fault, or
        cannot serve where the one before it can."""
        await asyncio.sleep(0)  # A kept model has nothing to wait for, and connects now.
        before = {model.settings.name: model for model in previous.models}
        pairs = [(model, before.get(model.settings.name)) for model in self.models]
        faults = await asyncio.gather(*(self._fault(*pair) for pair in pairs))
        if any(faults):
            raise ConfigError("\n".join(filter(None, faults)))

    async def _fault(self, model: ServedModel, old: ServedModel | None) -> str | None:
        connected = self._tasks[model]
        if old and old.pool is model.pool:
            return None if old.error else model.error
        checked = asyncio.create_task(model.pool.status())
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOAD_SECONDS):
                    await asyncio.wait([connected, checked], return_when=asyncio.FIRST_COMPLETED)
                    if model.pool.ready:
                        await asyncio.wait([connected])
        finally:
            checked.cancel()
        if model.error or model.ready or not (old and old.ready):
            return model.error
        down = [f"worker {each.key}: {each.error}" for each in model.pool.workers if each.error]
        cause = "; ".join(down) or f"it did not load in {_LOAD_SECONDS} s"
        return f"model {model.settings.name!r} would stop serving: {cause}"

    def take_over(self, previous: Gateway) -> None:
        """Bring what it shares with the gateway before it into line with this configuration."""
        previous._first = False
        for model in self.opened:
            model.pool.relist(model.settings.workers)
        self.plugins.take_over()

    def _served(self, settings: ModelSettings) -> ServedModel:
        flush_interval = self.settings.server.flush_interval
        pool = self.parts.keep(
            ("model", settings.name),
            partial(Pool, settings, flush_interval),
            (without(settings, "workers", "aliases"), flush_interval, self._registry),
            Pool.aclose,
            lambda pool: pool in self._inherited and pool.outlasts(settings.workers),
        )
        if kept := self._inherited.get(pool):
            return kept.again(settings, self.plugins)
        return ServedModel(settings, pool, self.plugins, self._registry)

    def _open(self, settings: ModelSettings) -> ServedModel:
        model = self._served(settings)
        model.patience = 30  # Its server is up, but may have to load it.
        if not self._inherited:  # Otherwise `running` is still to come.
            self._start(model)
        return model

    def _start(self, model: ServedModel) -> None:
        model.pool.start()
        self._tasks[model] = asyncio.create_task(self._connect(model), context=Context())

    async def _stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _connect(self, model: ServedModel) -> None:
        try:
            await model.prepare()
            await model.connect()
        except Exception as error:
            if not isinstance(error, ConfigError):
                log.exception("model failed to load", model=model.settings.name)
                model.error = f"model {model.settings.name!r} failed to load"
            # One model's fault does not take down the others.
            if self._first and all(other.error for other in self.models):
                self.failure.set_result(ConfigError(model.error))
            else:
                log.error("model cannot be served", model=model.settings.name, cause=model.error)

    def names(self, caller: Caller | None = None) -> list[str]:
        own = [name for model in self.models if not model.undecided for name in model.names]
        adapters = [name for model in self.models for name in model.pool.loras]
        patterns = {alias for model in self.models for alias in model.settings.patterns}
        names = dict.fromkeys([*own, *self.catalog.offered.values(), *adapters])
        listed = (name for name in names if name not in patterns)
        return [name for name in listed if caller is None or self.allows(caller, name)]

    def matched(self, name: str) -> ServedModel | None:
        """The model that has this name only through a pattern. Any real name comes first."""
        if (model := self._patterns.find(name)) is None or name in self.catalog.offered:
            return None
        return None if any(name in x.names or name in x.pool.loras for x in self.models) else model

    def allows(self, caller: Caller, name: str) -> bool:
        """To be allowed one of a model's names is to be allowed all of them."""
        if caller.models is None:
            return True
        if model := self.matched(name):
            return not caller.models.isdisjoint(model.names)
        listed = self.catalog.offered.get(name, name)
        known = (
            model.names for each in (name, listed) for model in self.models if each in model.names
        )
        return not caller.models.isdisjoint(next(known, (name, listed)))

    def only_model(self, caller: Caller) -> str | None:
        """The model's name, if there is just one. Its aliases do not count."""
        own = [model for model in self.models if not model.undecided]
        listed = set(self.catalog.offered.values()).difference(*(model.names for model in own))
        names = [*(model.names[0] for model in own), *listed]
        names = [name for name in names if self.allows(caller, name)]
        return names[0] if len(names) == 1 else None

    def find(self, name: str, caller: Caller) -> ServedModel:
        """A model that is not for this caller is as unknown as one that does not exist."""
        if not self.allows(caller, name):
            raise UnknownModel(name, self.names(caller))
        model = self._find(name, caller)
        account().served = model.settings.name
        return model

    def _find(self, name: str, caller: Caller) -> ServedModel:
        for model in self.models:
            if model.answers_to(name):
                return model
        if (listed := self.catalog.offered.get(name)) is None:
            if base := next((model for model in self.models if name in model.pool.loras), None):
                return base
            if matched := self.matched(name):
                return matched
            raise UnknownModel(name, self.names(caller))
        known = (model for model in self.models if listed in model.names)
        return next(known, None) or self.catalog.open(listed)

    def peek(self, name: str) -> ServedModel | None:
        """As `find`, but it opens no model, and is None for one that is not open."""
        model = next((model for model in self.models if model.answers_to(name)), None)
        if model is None:
            listed = self.catalog.offered.get(name)
            others = (x for x in self.opened if listed in x.names or name in x.pool.loras)
            model = next(others, None) or self.matched(name)
        return model

    def facts(self, name: str) -> ModelFacts | None:
        """What is known of a model once it has had a worker."""
        return model.backend.facts if (model := self.peek(name)) and model.backend else None

    async def locate(self, name: str, caller: Caller) -> ServedModel:
        """As `find`, once the model has had its first worker."""
        await self.find(name, caller).settle()
        await self.find(name, caller).settle()  # Its workers may have named another.
        if (model := self.find(name, caller)).backend is None:
            raise UnknownModel(name, self.names(caller))
        return model

    async def count_tokens(self, request: Request) -> int:
        return (await usage_of(await self.generate(replace(request, purpose="count")))).prompt

    def _route(self, request: Request) -> Awaitable[Stream]:
        model = self.find(request.model, request.caller)
        guessed = request.model not in model.names and model.answers_to(request.model)
        return self._route_later(model, request) if guessed else model.generate(request)

    async def _route_later(self, unnamed: ServedModel, request: Request) -> Stream:
        """Which names the workers have is not known until one is up."""
        await unnamed.settle()
        return await self.find(request.model, request.caller).generate(request)
