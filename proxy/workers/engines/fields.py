"""Values that several engines spell alike."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import msgspec

from proxy.core.errors import WorkerFailed
from proxy.core.request import GrammarKind, Sampling

ALL_GRAMMARS: frozenset[GrammarKind] = frozenset(get_args(GrammarKind))
COMMON = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)
_INT32 = 2**31 - 1


def given(sampling: Sampling, *same: str, **renamed: str) -> dict[str, Any]:
    """The parameters that are set, under the engine's names: `engine_name="our_name"`."""
    names = {name: name for name in same} | renamed
    values = {
        theirs: value
        for theirs, ours in names.items()
        if (value := getattr(sampling, ours)) is not None
    }
    # "No limit" is -1, 0 or any large number, by engine; leaving it out suits them all.
    if not 0 < values.get("top_k", 1) <= _INT32:
        del values["top_k"]
    return values


def seed(sampling: Sampling) -> int | None:
    """The seed in 31 bits, which every engine takes and none reads as "random"."""
    return None if sampling.seed is None else sampling.seed % _INT32


def finish(reason: str) -> Literal["stop", "length"]:
    if reason == "stop":
        return "stop"
    if reason == "length":
        return "length"
    raise WorkerFailed(f"The worker gave up on the request ({reason[:100] or 'no reason'}).")


def grammar_start(value: object) -> Literal["first_token", "after_reasoning"] | None:
    if value == "first_token":
        return "first_token"
    return "after_reasoning" if value == "after_reasoning" else None


def defaults(advertised: object) -> Mapping[str, float]:
    """A model's sampling defaults, from an object or its JSON text."""
    if isinstance(advertised, str):
        try:
            advertised = msgspec.json.decode(advertised)
        except ValueError:
            return {}
    if not isinstance(advertised, dict):
        return {}
    return {
        name: value for name in COMMON if isinstance(value := advertised.get(name), int | float)
    }
