"""The whole configuration."""

from collections import Counter
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from proxy.config.base import BASE_DIR, Table
from proxy.config.callers import CallerSettings
from proxy.config.formats import FormatsSettings
from proxy.config.mcp import HostedTools, McpSettings
from proxy.config.middleware import MiddlewareSettings, PluginSettings
from proxy.config.models import UNNAMED, ModelSettings
from proxy.config.routes import DEFAULTS, Routes
from proxy.config.server import Limits, ServerSettings
from proxy.config.store import StoreSettings
from proxy.config.telemetry import LoggingSettings, TelemetrySettings


class Settings(BaseSettings, Table):
    model_config = SettingsConfigDict(env_prefix="PROXY_", env_nested_delimiter="__")

    models: tuple[ModelSettings, ...] = Field(min_length=1)
    server: ServerSettings = ServerSettings()
    callers: tuple[CallerSettings, ...] = ()
    limits: Limits = Limits()
    routes: Routes = DEFAULTS
    middleware: MiddlewareSettings = MiddlewareSettings()
    plugins: tuple[PluginSettings, ...] = ()
    formats: FormatsSettings = Field(default_factory=FormatsSettings)
    mcp: McpSettings = Field(default_factory=McpSettings)
    hosted_tools: HostedTools = {}
    store: StoreSettings = Field(default_factory=StoreSettings)
    telemetry: TelemetrySettings = TelemetrySettings()
    logging: LoggingSettings = LoggingSettings()
    _folder: Path = PrivateAttr(default_factory=lambda: BASE_DIR.get())

    @property
    def folder(self) -> Path:
        """Where relative paths start."""
        return self._folder

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
        return sources["env_settings"], sources["init_settings"]

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        names = Counter(name for model in self.models for name in (model.name, *model.aliases))
        name, count = names.most_common(1)[0]
        if count > 1:
            raise ValueError(f"{name!r} is used twice as a model's name or alias")
        return self

    @model_validator(mode="after")
    def _hosted_tools_know_their_servers(self) -> Self:
        for stand_in in self.hosted_tools.values():
            stand_in.learn(self.mcp)
        return self

    @model_validator(mode="after")
    def _callers_fit(self) -> Self:
        models = [name for model in self.models for name in (model.name, *model.aliases)]
        for index, caller in enumerate(self.callers):
            if any(other.name == caller.name for other in self.callers[:index]):
                raise ValueError(f"{caller.name!r} is used twice as a caller's name")
            if UNNAMED not in models:  # Otherwise the workers have names of their own.
                _all_known(f"callers[{index}].models", caller.models or (), models)
            _all_known(f"callers[{index}].mcp_servers", caller.mcp_servers or (), self.mcp.labels)
        return self


def _all_known(key: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            hint = "".join(f"; did you mean {near}?" for near in get_close_matches(name, known, 1))
            raise ValueError(f"{key}: {name!r} is not configured{hint}")
