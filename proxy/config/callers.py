"""`[[callers]]`: who has which keys, and what each may use."""

from typing import Self

from pydantic import Field, PositiveInt, SecretStr, field_validator, model_validator

from proxy.config.base import LocalFile, Table
from proxy.config.server import ApiKey

_NAME = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._@-")


class CallerSettings(Table):
    name: str = Field(min_length=1, max_length=64)
    api_keys: tuple[ApiKey, ...] = ()
    api_key_files: tuple[LocalFile, ...] = ()
    models: tuple[str, ...] | None = None
    """Left out: all of them."""
    adapters: tuple[str, ...] = ()
    """LoRA adapters to allow beside `models`. Only the workers know which there are."""
    mcp_servers: tuple[str, ...] | None = None
    """Left out: all of them, and a request's own."""
    requests_per_minute: PositiveInt | None = None
    tokens_per_minute: PositiveInt | None = None
    concurrent_requests: PositiveInt | None = None
    priority: int = Field(0, ge=-10, le=10)
    """Each step doubles its share of the places that come free in a model's queue."""
    cache_salt: SecretStr | None = Field(None, min_length=16)
    """Keeps its prompt caches apart. Whoever knew it could send the same salt, so it is secret."""

    @field_validator("name")
    @classmethod
    def _is_plain(cls, name: str) -> str:
        if not _NAME.issuperset(name):
            raise ValueError("a name holds only ASCII letters, digits and . _ @ -")
        return name

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.api_keys or self.api_key_files):
            raise ValueError("give api_keys or api_key_files")
        if self.adapters and self.models is None:
            raise ValueError("adapters limits nothing without models; give both, or neither")
        return self
