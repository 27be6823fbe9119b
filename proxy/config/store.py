"""`[store]`: where responses, approvals and hidden MCP rounds are kept."""

from proxy.config.base import Table


class StoreSettings(Table):
    url: str | None = None
