"""From the sampling that a request asks for to the sampling that a worker is sent."""

from collections.abc import Mapping
from typing import Any

from proxy.config.models import ModelSettings
from proxy.core.errors import InvalidRequest
from proxy.core.request import Request, Sampling, amended
from proxy.workers.adapter import WorkerInfo

_UNKNOWN_ROOM = 4096
"""The length of a reply when nothing gives one, nor the size of the context."""
_NEUTRAL: dict[str, object] = {
    "min_tokens": 0,
    "min_p": 0,
    "top_p": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "ignore_eos": False,
}


def defaults(settings: ModelSettings, *fallbacks: Mapping[str, Any]) -> dict[str, Any]:
    """The operator's defaults, then those of each fallback in turn."""
    merged: dict[str, Any] = {}
    for source in (settings.sampling.model_dump(), *fallbacks):
        for name, value in source.items():
            if value is not None and name in Sampling.__dataclass_fields__:
                merged.setdefault(name, value)
    return merged


def with_defaults(sampling: Sampling, values: Mapping[str, Any]) -> Sampling:
    unset = {name: value for name, value in values.items() if getattr(sampling, name) is None}
    if "max_tokens" in unset:
        # The client did not choose this length, so it is not refused for it.
        unset["max_tokens"] = max(unset["max_tokens"], sampling.min_tokens or 0)
        unset["clamp"] = True
    return amended(sampling, **unset) if unset else sampling


def reply_length(sampling: Sampling, prompt: int, context: int | None, param: str) -> int:
    """How many tokens may follow a prompt of `prompt` tokens, which `param` names."""
    length = sampling.max_tokens
    if context is None:
        length = length or max(_UNKNOWN_ROOM, sampling.min_tokens or 0)
    elif (room := context - prompt) < max(1, min(sampling.reserve, context // 4)):
        raise InvalidRequest(
            f"The prompt has {prompt} tokens, but the model's maximum context length is {context} "
            "tokens, the reply included. Shorten the prompt.",
            param=param,
            code="context_length_exceeded",
        )
    elif length is None or (length > room and sampling.clamp):
        length = room
    elif length > room:
        raise InvalidRequest(
            f"The prompt has {prompt} tokens and the model's maximum context length is {context} "
            f"tokens, which leaves {room} for the reply, not {length}. Ask for fewer.",
            param="max_tokens",
            code="context_length_exceeded",
        )
    if (sampling.min_tokens or 0) > length:
        raise InvalidRequest(
            f"min_tokens is {sampling.min_tokens}, but the reply can have {length} tokens at most.",
            param="min_tokens",
        )
    return length


def check_ids(sampling: Sampling, vocabulary: int) -> None:
    for param in "logit_bias", "stop_token_ids":
        for token in getattr(sampling, param) or ():
            if not 0 <= token < vocabulary:
                raise InvalidRequest(
                    f"Token id {token} is outside the model's vocabulary, 0 to {vocabulary - 1}.",
                    param=param,
                )


def ignored(request: Request, info: WorkerInfo) -> list[str]:
    """Warnings of what the request asks for and a token-level worker does not get."""
    warnings = [
        f"{name} was ignored: the {info.protocol} protocol cannot carry it"
        for name in sorted(info.unsupported)
        if name != "stop"
        and getattr(request.sampling, name) not in (None, (), {}, _NEUTRAL.get(name))
    ]
    if request.extra:
        warnings.append(f"unknown fields were ignored: {', '.join(request.extra)}")
    return warnings
