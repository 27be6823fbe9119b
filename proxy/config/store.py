"""`[store]`: where responses, approvals and hidden MCP rounds are kept."""

import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from proxy.config.base import LocalPath, Table


class StoreSettings(Table):
    path: LocalPath | None = None
    """A SQLite file. Left out: one in the user's data folder."""
    url: SecretStr | None = None
    """A Redis or Valkey server, in place of SQLite."""
    ttl: float = Field(30 * 24 * 3600, gt=0, le=1e10)
    """Seconds from a record's writing to its expiry."""
    max_mb: float = Field(1024, gt=0, le=1e8)
    timeout: float = Field(5, gt=0, le=3600)

    @field_validator("url")
    @classmethod
    def _names_a_server(cls, value: SecretStr | None) -> SecretStr | None:
        if value is not None and not _is_server(value.get_secret_value()):
            raise ValueError(
                "should be redis://[[user]:password@]host[:port][/db], with the password "
                "percent-encoded, or the same with rediss, valkey or valkeys, or unix:///socket; "
                "a SQLite file goes in store.path"
            )
        return value

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.path is not None and self.url is not None:
            raise ValueError("give path or url, not both")
        return self


def _is_server(url: str) -> bool:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:  # Its message may quote the password.
        return False
    if parts.scheme == "unix":
        return url.startswith("unix://") and bool(parts.path)
    return (
        parts.scheme in ("redis", "rediss", "valkey", "valkeys")
        and bool(parts.hostname)
        and port != 0
        and re.fullmatch(r"/?\d*", parts.path) is not None
        # An unescaped ? or # in the password would turn its start into the address.
        and "@" not in parts.query + parts.fragment
    )
