"""Everything behind the HTTP APIs: the models, the MCP servers and the store."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import structlog

from proxy.app.plugins import load_plugins
from proxy.app.served import ServedModel
from proxy.app.wiring import Shared
from proxy.config.models import UNNAMED
from proxy.config.server import is_loopback
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError, UnknownModel
from proxy.core.request import Request
from proxy.core.stream import Stream
from proxy.formats import Registry
from proxy.mcp import Hub
from proxy.middleware.mcp import McpLoop
from proxy.store import open_store

log = structlog.get_logger(__name__)


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Check all that needs no network. Raises `ConfigError`."""
        self.settings = settings
        self.store = open_store(settings.store)
        self.hub = Hub(settings.mcp) if settings.middleware.mcp.enabled else None
        loop = McpLoop(self.hub, self.store, settings.middleware.mcp) if self.hub else None
        if self.hub and self.hub.configured:
            _check_mcp(settings)
        shared = Shared(settings, load_plugins(settings), loop)
        registry = Registry(settings.formats)
        # The unnamed model goes last, so that the name it learns cannot hide another.
        ordered = sorted(settings.models, key=lambda model: model.name == UNNAMED)
        self.models = [ServedModel(model, shared, registry) for model in ordered]
        self.failure: asyncio.Future[ConfigError] = asyncio.get_running_loop().create_future()
        """Set when workers have come up and no model could be served."""

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Load what is local, start the MCP servers, and look for workers in the background."""
        async with self.closing():
            for model in self.models:
                await model.prepare()
            for model in self.models:
                model.pool.start()
            tasks = [asyncio.create_task(self._connect(model)) for model in self.models]
            try:
                if self.hub:
                    await self.hub.start()
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def closing(self) -> AsyncExitStack:
        stack = AsyncExitStack()
        for part in self.store, *self.models, self.hub:
            if part is not None:
                stack.push_async_callback(part.aclose)
        return stack

    async def _connect(self, model: ServedModel) -> None:
        try:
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
        return [name for model in self.models for name in model.names]

    def find(self, name: str) -> ServedModel:
        for model in self.models:
            if model.answers_to(name):
                return model
        raise UnknownModel(name, self.names())

    async def generate(self, request: Request) -> Stream:
        return await self.find(request.model).generate(request)

    async def count_tokens(self, request: Request) -> int:
        return await self.find(request.model).count_tokens(request)


def _check_mcp(settings: Settings) -> None:
    server = settings.server
    if not (is_loopback(server.host) or server.keyed or server.allow_unauthenticated):
        raise ConfigError(
            f"anyone who can reach {server.host}:{server.port} could run the MCP servers' tools; "
            "set server.api_keys, or server.allow_unauthenticated = true"
        )
    for model in settings.models:
        parsed = model.protocol != "chat" or model.tool_format != "auto"
        if parsed and not settings.middleware.tool_calls.enabled:
            raise ConfigError(
                f"MCP servers need middleware.tool_calls to read the calls of {model.name!r}; "
                'enable it, disable middleware.mcp, or leave parsing to protocol = "chat"'
            )
