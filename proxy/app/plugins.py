"""Loads middleware, the built-in five as a third party's, and starts and stops them.

A middleware is a function, or a class whose instances are. A class with a pydantic model named
`Settings` is given its validated table, and one that asks for a `context` is given that too. There
is one instance, which all models share.
"""

import asyncio
import inspect
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import structlog
from pydantic import ValidationError

from proxy.app.boundary import bounded
from proxy.app.chain import POSITIONS, ROUTING, STAGES, TOOL, Link, Loaded, link
from proxy.config.load import describe
from proxy.config.middleware import PluginSettings
from proxy.config.settings import Settings
from proxy.context import Context, ModelFacts
from proxy.core.errors import ConfigError
from proxy.core.stream import NextTool, ToolResult, ToolRun
from proxy.store import Store

log = structlog.get_logger(__name__)

GROUP = "proxy.middleware"
_START_SECONDS = 120
_STOP_SECONDS = 10
_their_log = partial(structlog.get_logger, "proxy.middleware")


class Plugins:
    def __init__(self, settings: Settings, store: Store) -> None:
        """Raises `ConfigError`."""
        self._models: dict[str, ModelFacts] = {}
        self._watchers: list[Callable[[ModelFacts], object]] = []
        self._tool: list[Callable[[ToolRun, NextTool], Awaitable[ToolResult]]] = []
        self._plugins: dict[str | None, list[Link]] = defaultdict(list)
        self.lasting: dict[str, AbstractAsyncContextManager[object]] = {}
        """The third parties' that are started and stopped, by their places in the file."""
        context = Context(
            settings, store, _their_log(), self._models, self._watchers.append, self._run_tool
        )
        self._builtins = {
            stage.name: _build(stage.builtin, table, context)
            for stage in STAGES
            if stage.builtin and (table := getattr(settings.middleware, str(stage.name))).enabled
        }
        for index, entry in enumerate(settings.plugins):
            self._load(entry, f"plugins[{index}]", context)
        self.loaded = Loaded(self._builtins, self._plugins)

    def announce(self, facts: ModelFacts, names: list[str]) -> None:
        """Raises `ConfigError` if a middleware cannot serve such a model."""
        for watcher in self._watchers:
            watcher(facts)
        self._models |= dict.fromkeys(names, facts)

    async def start(self, stack: AsyncExitStack) -> None:
        """Enter every middleware that lasts. `stack` leaves them, the last first."""
        for key in self.lasting:
            await self.start_one(key, stack)
        for builtin in self._builtins.values():
            if isinstance(builtin, AbstractAsyncContextManager):
                await stack.enter_async_context(builtin)

    async def start_one(self, key: str, stack: AsyncExitStack) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS) as limit:
                await self.lasting[key].__aenter__()
        except Exception as error:
            late = f"it took over {_START_SECONDS} s"
            cause = late if limit.expired() else f"{type(error).__name__}: {error}"
            raise ConfigError(f"{key}: cannot start: {cause}") from None
        stack.push_async_callback(self._stop, key)

    async def _stop(self, key: str) -> None:
        try:
            async with asyncio.timeout(_STOP_SECONDS):
                await self.lasting[key].__aexit__(None, None, None)
        except Exception:
            log.exception("plugin failed to stop", plugin=key)

    def _load(self, entry: PluginSettings, key: str, context: Context) -> None:
        if entry.before not in POSITIONS:
            raise ConfigError(f"{key}.before: should be one of {', '.join(POSITIONS)}")
        if not entry.enabled:
            return
        name = entry.use.rpartition(":")[2]
        context = replace(context, log=_their_log(plugin=name))
        try:
            target = _find(entry.use, context.config.folder)
            plugin = _build(target, _validated(target, entry.settings, key), context)
        except ConfigError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"{key}: cannot load {entry.use!r}: {cause}") from None
        if isinstance(plugin, AbstractAsyncContextManager):
            self.lasting[key] = plugin
        elif hasattr(plugin, "__aenter__") or hasattr(plugin, "__aexit__"):
            raise ConfigError(f"{key}: {name} needs both __aenter__ and __aexit__, or neither")
        if entry.before == TOOL.name:
            self._tool.append(plugin)
        else:
            held = bounded(f"the plugin {name}", plugin, may_route=entry.before == ROUTING.name)
            self._plugins[entry.before].append((f"plugin:{name}", held))

    def _run_tool(self, run: ToolRun, execute: NextTool) -> Awaitable[ToolResult]:
        for plugin in reversed(self._tool):
            execute = link(plugin, execute)
        return execute(run)


def _find(use: str, folder: Path) -> Any:
    module, colon, name = use.rpartition(":")
    if not colon:
        installed = entry_points(group=GROUP)
        if use not in installed.names:
            known = ", ".join(sorted(installed.names)) or "none"
            raise LookupError(
                f"no such entry point in {GROUP} (installed: {known}); "
                "a path is written package.module:Name or file.py:Name"
            )
        return installed[use].load()
    if not module.endswith(".py"):
        return pkgutil.resolve_name(use)
    spec = spec_from_file_location(f"proxy_plugin_{Path(module).stem}", folder / module)
    assert spec and spec.loader
    loaded = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return getattr(loaded, name)


def _validated(target: Any, values: dict[str, Any], key: str) -> object:
    if (table := getattr(target, "Settings", None)) is None:
        if values:
            raise ConfigError(f"{key}.settings: this plugin takes no settings")
        return None
    try:
        return table.model_validate(values, extra="forbid")
    except ValidationError as error:
        raise ConfigError(describe(error, table, f"{key}.settings")) from None


def _build(target: Any, settings: object, context: Context) -> Any:
    arguments = [settings] if hasattr(target, "Settings") else []
    if arguments or inspect.isclass(target):
        asks = "context" in inspect.signature(target).parameters
        target = target(*arguments, context=context) if asks else target(*arguments)
    inspect.signature(target).bind("request", "call_next")
    return target
