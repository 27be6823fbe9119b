"""The whole configuration."""

from collections import Counter
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from proxy.config.base import BASE_DIR, Table
from proxy.config.formats import FormatsSettings
from proxy.config.mcp import HostedTools, McpSettings
from proxy.config.middleware import MiddlewareSettings, PluginSettings
from proxy.config.models import ModelSettings
from proxy.config.routes import DEFAULTS, Routes
from proxy.config.server import Limits, ServerSettings
from proxy.config.store import StoreSettings
from proxy.config.telemetry import LoggingSettings, TelemetrySettings


class Settings(BaseSettings, Table):
    model_config = SettingsConfigDict(env_prefix="PROXY_", env_nested_delimiter="__")

    models: tuple[ModelSettings, ...] = Field(min_length=1)
    server: ServerSettings = ServerSettings()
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
