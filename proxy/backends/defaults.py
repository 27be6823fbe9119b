"""The sampling parameters that a request gets where it leaves them out."""

from collections.abc import Mapping
from typing import Any

from proxy.config.models import ModelSettings
from proxy.core.request import Sampling, amended


def defaults(settings: ModelSettings, *fallbacks: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's defaults, then those of each fallback in turn."""
    merged: dict[str, Any] = {}
    for source in (settings.sampling.model_dump(), *fallbacks):
        for name, value in source.items():
            if value is not None and name in Sampling.__dataclass_fields__:
                merged.setdefault(name, value)
    return merged


def with_defaults(sampling: Sampling, values: Mapping[str, Any]) -> Sampling:
    if not values:
        return sampling
    unset = {name: value for name, value in values.items() if getattr(sampling, name) is None}
    if "max_tokens" in unset:
        # The client did not choose this length, so it is not refused for it.
        unset["max_tokens"] = max(unset["max_tokens"], sampling.min_tokens or 0)
        unset["clamp"] = True
    return amended(sampling, **unset) if unset else sampling
