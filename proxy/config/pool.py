"""`[models.pool]`: routing, health, deadlines and admission."""

from proxy.config.base import Table


class PoolSettings(Table):
    health_interval: float = 5
