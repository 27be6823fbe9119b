"""Keeps responses, conversations, approvals and hidden MCP rounds, in SQLite or in Redis."""

from importlib.util import find_spec

from platformdirs import user_data_path

from proxy.config.store import StoreSettings
from proxy.core.errors import ConfigError
from proxy.store.records import Store
from proxy.store.sqlite import SqliteDatabase

__all__ = ["Store", "open_store"]


def open_store(settings: StoreSettings) -> Store:
    """Nothing is created or connected until the first use."""
    if settings.url is None:
        path = settings.path or user_data_path("llm-edge-proxy", appauthor=False) / "store.db"
        return Store(SqliteDatabase(path, settings.timeout), settings)
    if find_spec("redis") is None:
        raise ConfigError(
            "store.url needs the `redis` extra; in the checkout: pip install '.[redis]'"
        )
    from proxy.store.redis import RedisDatabase

    return Store(RedisDatabase(settings.url.get_secret_value()), settings)
