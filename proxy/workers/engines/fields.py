"""Values that several engines spell alike, brought into the range that all of them take."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

import msgspec

from proxy.core.errors import WorkerFailed
from proxy.core.request import Grammar, GrammarKind, Prompt, Sampling
from proxy.prompt.ids import TokenIds
from proxy.schema.patterns import escape
from proxy.workers.adapter import TokenLogprob

ALL_GRAMMARS: frozenset[GrammarKind] = frozenset(get_args(GrammarKind))
RANDOM = ("top_p", "top_k", "min_p")
PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
COMMON = ("temperature", *RANDOM, *PENALTIES)

_INT32 = 2**31 - 1
# Some engines refuse a zero `top_p` or penalty, and others read it as 1. Zero `top_k` is no limit.
_LEAST = {"top_p": 1e-6, "repetition_penalty": 1e-6, "top_k": 0}
_NEVER = -9999.0


def given(sampling: Sampling, *same: str, **renamed: str) -> dict[str, Any]:
    """The numeric parameters that are set, under the engine's names: `theirs="ours"`."""
    held = vars(sampling)
    values = {name: _in_range(name, held[name]) for name in same if held[name] is not None}
    for theirs, ours in renamed.items():
        if held[ours] is not None:
            values[theirs] = _in_range(ours, held[ours])
    return values


def _in_range(name: str, value: float) -> float:
    if name == "seed":
        return value % (_INT32 + 1)  # 31 bits fit every engine, and avoid the -1 that means random.
    if name in _LEAST and value < _LEAST[name]:
        return _LEAST[name]
    return _INT32 if value > _INT32 else value


def prompt_ids(prompt: Prompt) -> list[int]:
    ids = prompt.ids
    return ids.array.tolist() if isinstance(ids, TokenIds) else list(ids)


def choices(grammar: Grammar) -> list[str]:
    return msgspec.json.decode(grammar.value, type=list[str])


def basic(grammar: Grammar) -> Grammar:
    """The same grammar, for an engine that knows neither `json_object` nor `choice`."""
    if grammar.kind == "json_object":
        return Grammar("json_schema", '{"type":"object"}')
    if grammar.kind == "choice":
        return Grammar("regex", any_of(choices(grammar)))
    return grammar


def any_of(options: Iterable[str]) -> str:
    """A regex for a choice."""
    return f"({'|'.join(map(escape, options))})"


def logprob(
    token: int, value: float | None, top: Iterable[tuple[int, float | None]], count: int
) -> TokenLogprob:
    """With the `count` likeliest alternatives, in order: engines add the chosen token to them."""
    ranked = sorted(((other, _finite(odds)) for other, odds in top), key=lambda pair: -pair[1])
    return TokenLogprob(token, _finite(value), ranked[:count])


def _finite(value: float | None) -> float:
    """JSON has no minus infinity, which a grammar gives to the tokens that it rules out."""
    return value if value is not None and value > _NEVER else _NEVER


def finish(reason: str) -> Literal["stop", "length"]:
    if reason in ("stop", "stop_word", "eos"):
        return "stop"
    if reason in ("length", "limit"):
        return "length"
    raise WorkerFailed(f"The worker gave up on the request ({reason[:100] or 'no reason'}).")


def defaults(*advertised: object) -> Mapping[str, float]:
    """A model's sampling defaults, from objects or their JSON text. The last has the last word."""
    values: dict[str, float] = {}
    for source in advertised:
        if isinstance(source, str) and source.startswith("{"):
            source = msgspec.json.decode(source)
        if isinstance(source, dict):
            values |= {k: v for k, v in source.items() if k in COMMON and type(v) in (int, float)}
    return values


def least(*limits: int | None) -> int | None:
    """The tightest of the limits that a worker states; zero states none."""
    return min(filter(None, limits), default=None)
