"""`[models.pool]`: routing, health, deadlines and admission. Times are in seconds."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from proxy.config.base import Table


class PoolSettings(Table):
    expand_dns: Literal["auto", "always", "never"] = "auto"
    """Whether each address of a name is a worker of its own. `auto`: if all are private."""
    health_interval: PositiveFloat = 5
    """Between the checks of a healthy worker, and between look-ups of a name."""
    health_timeout: PositiveFloat = 15
    connect_timeout: PositiveFloat = 5
    first_token_timeout: PositiveFloat = 600
    silence_timeout: PositiveFloat = 300
    retries: NonNegativeInt = 2
    """How many other workers a round may try before its first output."""
    resumes: NonNegativeInt = 2
    """How many workers a round may lose, its retries included, and still go on at another."""
    resume_timeout: PositiveFloat = 30
    """How long such a round waits for a worker."""
    max_active: PositiveInt = 4096
    max_queued: NonNegativeInt = 1024
    queue_timeout: PositiveFloat = 60
