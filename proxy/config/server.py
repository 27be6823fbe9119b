"""`[server]` and `[limits]`: the side that faces clients."""

from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from proxy.config.base import LocalFile, Table
from proxy.core.pace import Pace

ApiKey = Annotated[SecretStr, Field(min_length=1)]


def _pace(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    with suppress(ValidationError):
        pace = validate(value.lower() if isinstance(value, str) else value)
        if pace == "auto" or 0 <= pace <= 1:
            return pace
    raise ValueError('should be "auto", or seconds from 0 to 1')


class ServerSettings(Table):
    host: str = Field("127.0.0.1", min_length=1)  # Empty would mean every address.
    port: int = Field(8080, ge=0, le=65535)
    workers: PositiveInt = 1
    profile: Literal["default", "fast"] = "default"
    http: Literal["hypercorn", "uvicorn"] = "hypercorn"
    api_keys: tuple[ApiKey, ...] = ()
    api_key_files: tuple[LocalFile, ...] = ()
    allow_unauthenticated: bool = False
    cert_file: LocalFile | None = None
    key_file: LocalFile | None = None
    cors_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    keep_alive_interval: PositiveFloat = 10
    flush_interval: Annotated[Pace, WrapValidator(_pace)] = "auto"
    watch_interval: float = Field(2, ge=0)
    """Seconds between looks at the configuration's files. 0: reload only on SIGHUP."""
    shutdown_delay: float = Field(0, ge=0)
    shutdown_timeout: float = Field(25, ge=0)

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("TLS needs both cert_file and key_file")
        return self


class Limits(Table):
    body_mb: PositiveFloat = 32
    in_flight_mb: PositiveFloat = 384
    nesting: int = Field(128, ge=8, le=256)
    values: PositiveInt = 1_000_000
    messages: PositiveInt = 10_000
    tools: PositiveInt = 1024
    n: PositiveInt = 32
    logprobs: PositiveInt = 2_000_000
    receive_timeout: PositiveFloat = 60
    send_timeout: PositiveFloat = 60
    idle_timeout: PositiveInt = 75
    """Longer than load balancers keep an idle connection, so that they close first."""


@lru_cache(maxsize=64)
def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
