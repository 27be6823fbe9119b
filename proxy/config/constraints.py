"""`[middleware.constraints]`."""

from typing import Literal

from pydantic import Field

from proxy.config.base import Table


class ConstraintsSettings(Table):
    enabled: bool = True
    strict_level: Literal["auto", "function", "parameter"] = "auto"
    max_calls: int = Field(16, ge=1, le=1024)
    """In one reply that can hold nothing but calls. Small models repeat a forced call for ever."""
    compile_seconds: float = Field(5, ge=0)
    """Processor time for trying a new grammar where xgrammar is installed. 0 skips the trial."""
