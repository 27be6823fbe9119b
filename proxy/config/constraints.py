"""`[middleware.constraints]`."""

from typing import Literal

from proxy.config.base import Table


class ConstraintsSettings(Table):
    enabled: bool = True
    strict_level: Literal["auto", "function", "parameter"] = "auto"
