"""`[telemetry]` and `[logging]`."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

from proxy.config.base import Table
from proxy.config.mcp import HeaderName, check_header_value

Level = Annotated[
    Literal["debug", "info", "warning", "error"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
]
Component = Literal[
    "api", "app", "formats", "grammar", "mcp", "middleware", "prompt", "store", "workers"
]
_Header = Annotated[
    SecretStr, AfterValidator(lambda value: SecretStr(check_header_value(value.get_secret_value())))
]


class TelemetrySettings(Table):
    """What is left out falls back on the standard `OTEL_*` variables."""

    endpoint: str | None = Field(None, pattern=r"^https?://")
    protocol: Literal["grpc", "http/protobuf"] | None = None
    headers: dict[HeaderName, _Header] = {}
    service_name: str | None = None
    sample_ratio: float | None = Field(None, ge=0, le=1)
    export_metrics: bool = True
    capture_content: bool | None = None


class LoggingSettings(Table):
    level: Level = "info"
    levels: dict[Component, Level] = {}
    format: Literal["auto", "console", "json"] = "auto"
