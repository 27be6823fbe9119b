"""Loads third parties' middleware.

A plugin is a middleware function, or a class whose instances are middleware. A class with a
pydantic model named `Settings` is given its validated `[plugins.settings]` table.
"""

import inspect
import pkgutil
import sys
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError

from proxy.config.load import describe
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.core.stream import Middleware

GROUP = "proxy.middleware"


@dataclass(frozen=True, slots=True)
class Plugin:
    name: str
    before: str
    middleware: Middleware


def load_plugins(settings: Settings) -> list[Plugin]:
    plugins = []
    for index, entry in enumerate(settings.plugins):
        if not entry.enabled:
            continue
        key = f"plugins[{index}]"
        try:
            middleware = _build(_find(entry.use, settings.folder), entry.settings, key)
        except ConfigError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise ConfigError(f"{key}: cannot load {entry.use!r}: {cause}") from None
        plugins.append(Plugin(f"plugin:{entry.use.rpartition(':')[2]}", entry.before, middleware))
    return plugins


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


def _build(target: Any, values: dict[str, Any], key: str) -> Middleware:
    table = getattr(target, "Settings", None)
    middleware: Any
    if table is not None:
        try:
            middleware = target(table.model_validate(values, extra="forbid"))
        except ValidationError as error:
            raise ConfigError(describe(error, table, f"{key}.settings")) from None
    elif values:
        raise ConfigError(f"{key}.settings: this plugin takes no settings")
    else:
        middleware = target() if inspect.isclass(target) else target
    inspect.signature(middleware).bind("request", "call_next")
    return cast(Middleware, middleware)
