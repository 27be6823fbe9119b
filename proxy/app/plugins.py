"""Loads middleware, the built-in five as a third party's, and starts and stops them.

A middleware is a function, or a class whose instances are. A class with a pydantic model named
`Settings` is given its validated table, and one that asks for a `context` is given that too. There
is one instance, which all models share.

A reload builds the built-in five again. A third party's instance stays while its table and its file
do, since what it holds in memory would be lost.
"""

import inspect
import pkgutil
import sys
from collections import ChainMap, Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

import structlog
from pydantic import ValidationError

from proxy.app.boundary import bounded
from proxy.app.chain import CALLERS, POSITIONS, ROUTING, STAGES, TOOL, Link, Loaded, link
from proxy.app.lifetime import Lifetime
from proxy.config.load import describe
from proxy.config.middleware import PluginSettings
from proxy.config.parts import Parts
from proxy.config.settings import Settings
from proxy.context import Context, ModelFacts
from proxy.core.errors import ConfigError
from proxy.core.stream import Middleware, NextTool, ToolResult, ToolRun
from proxy.store import Store
from proxy.telemetry import tracing

GROUP = "proxy.middleware"
_their_log = partial(structlog.get_logger, "proxy.middleware")


class _Plugin:
    """A third party's instance, with a context that follows the configuration."""

    def __init__(self, entry: PluginSettings, shared: Context, parts: Parts) -> None:
        self.name = entry.use.rpartition(":")[2]
        self.watchers: list[Callable[[ModelFacts], object]] = []
        self.models = ChainMap[str, ModelFacts]()
        """Those of each configuration that has requests, the newest first."""
        self.parts = parts
        self.context = Context(
            shared.config,
            shared.store,
            _their_log(plugin=self.name),
            self.models,
            self.watchers.append,
            lambda run, execute: self.run_tool(run, execute),
            parts.keep,
        )
        self.run_tool = shared.run_tool
        self.lifetime: Lifetime | None = None
        self.instance: Any = None

    def load(self, entry: PluginSettings, key: str, parts: Parts) -> None:
        try:
            target = _find(entry.use, self.context.config.folder, parts)
            if self.instance is not None:
                return
            plugin = _build(target, _validated(target, entry.settings, key), self.context)
        except ConfigError:
            raise
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"{key}: cannot load {entry.use!r}: {cause}") from None
        if isinstance(plugin, AbstractAsyncContextManager):
            self.lifetime = Lifetime(plugin, key)
        elif hasattr(plugin, "__aenter__") or hasattr(plugin, "__aexit__"):
            raise ConfigError(f"{key}: {self.name} needs both __aenter__ and __aexit__, or neither")
        self.instance = plugin

    async def aclose(self) -> None:
        if self.lifetime:
            await self.lifetime.stop()
        await self.parts.aclose()


class Plugins:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        parts: Parts | None = None,
        meter: Middleware | None = None,
    ) -> None:
        """`meter` is the stage of the named callers. Raises `ConfigError`."""
        self._parts = parts = parts or Parts()
        self._models: dict[str, ModelFacts] = {}
        self._watchers: list[Callable[[ModelFacts], object]] = []
        self._tool: list[Callable[[ToolRun, NextTool], Awaitable[ToolResult]]] = []
        self._plugins: dict[str | None, list[Link]] = defaultdict(list)
        self.theirs: list[_Plugin] = []
        self.lasting: dict[str, Lifetime] = {}
        """The third parties' that are started and stopped, by their places in the file."""
        self._context = Context(
            settings,
            store,
            _their_log(),
            self._models,
            self._watchers.append,
            self._run_tool,
            parts.keep,
        )
        self._builtins = {
            stage.name: _build(stage.builtin, table, self._context)
            for stage in STAGES
            if stage.builtin and (table := getattr(settings.middleware, str(stage.name))).enabled
        }
        if meter:
            self._builtins[CALLERS.name] = meter
        uses = Counter[str]()
        for index, entry in enumerate(settings.plugins):
            uses[entry.use] += 1
            self._load(entry, f"plugins[{index}]", (entry.use, uses[entry.use]))
        may_skip = not (settings.plugins or settings.mcp.servers or tracing.tracer)
        self.loaded = Loaded(self._builtins, self._plugins, may_skip)

    def announce(self, facts: ModelFacts, names: list[str]) -> None:
        """Raises `ConfigError` if a middleware cannot serve such a model."""
        for watchers in self._watchers, *(plugin.watchers for plugin in self.theirs):
            for watcher in watchers:
                watcher(facts)
        self._models |= dict.fromkeys(names, facts)

    async def start(self, stack: AsyncExitStack) -> None:
        """Enter every middleware that lasts. `stack` leaves the built-in ones."""
        for lifetime in self.lasting.values():
            await lifetime.start()
        for builtin in self._builtins.values():
            if isinstance(builtin, AbstractAsyncContextManager):
                await stack.enter_async_context(builtin)

    def take_over(self) -> None:
        """Show this configuration to the plugins that were kept."""
        for plugin in self.theirs:
            plugin.context.config, plugin.run_tool = self._context.config, self._run_tool
            plugin.models.maps.sort(key=lambda models: models is not self._models)

    def _load(self, entry: PluginSettings, key: str, owner: Hashable) -> None:
        if entry.before not in POSITIONS:
            raise ConfigError(f"{key}.before: should be one of {', '.join(POSITIONS)}")
        if not entry.enabled:
            return
        parts, context = self._parts, self._context
        file = _file(entry.use, context.config.folder)
        plugin = parts.keep(
            ("plugin", owner),
            lambda: _Plugin(entry, context, Parts(parts.files, parts, owner)),
            (entry.settings, file, context.store),
            _Plugin.aclose,
        )
        plugin.load(entry, key, parts)  # Only now, so that what a failed one kept is closed.
        self.theirs.append(plugin)
        plugin.models.maps.append(self._models)
        parts.keep(object(), lambda: plugin, close=self._withdraw)
        if plugin.lifetime:
            self.lasting[key] = plugin.lifetime
        if entry.before == TOOL.name:
            self._tool.append(plugin.instance)
        else:
            may_route = entry.before == ROUTING.name
            held = bounded(f"the plugin {plugin.name}", plugin.instance, may_route)
            self._plugins[entry.before].append((f"plugin:{plugin.name}", held))

    def _withdraw(self, plugin: _Plugin) -> None:
        plugin.models.maps[:] = [each for each in plugin.models.maps if each is not self._models]

    def _run_tool(self, run: ToolRun, execute: NextTool) -> Awaitable[ToolResult]:
        for plugin in reversed(self._tool):
            execute = link(plugin, execute)
        return execute(run)


def _file(use: str, folder: Path) -> Path | None:
    module = use.rpartition(":")[0]
    return (folder / Path(module).expanduser()).absolute() if module.endswith(".py") else None


def _find(use: str, folder: Path, parts: Parts) -> Any:
    _, colon, name = use.rpartition(":")
    if not colon:
        installed = entry_points(group=GROUP)
        if use not in installed.names:
            known = ", ".join(sorted(installed.names)) or "none"
            raise LookupError(
                f"no such entry point in {GROUP} (installed: {known}); "
                "a path is written package.module:Name or file.py:Name"
            )
        return installed[use].load()
    if (file := _file(use, folder)) is None:
        return pkgutil.resolve_name(use)
    # A file runs once for each version of it, since running it twice may register things twice.
    return getattr(parts.keep("module", partial(_run_file, file), file), name)


def _run_file(file: Path) -> ModuleType:
    """Not through an import, whose cache of bytecode misses two edits within one second."""
    name = f"proxy_plugin_{file.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    exec(compile(file.read_bytes(), file, "exec"), module.__dict__)
    return module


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
