"""From the sampling that a request asks for to the sampling that a worker is sent."""

from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.request import ADAPTER_FIELDS, Request, Sampling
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


def reply_length(request: Request, sampling: Sampling, prompt: int, context: int | None) -> int:
    """How many tokens may follow a prompt of `prompt` tokens."""
    length = sampling.max_tokens
    if context is None:
        length = length or max(_UNKNOWN_ROOM, sampling.min_tokens or 0)
    elif (room := context - prompt) < max(1, min(request.round.reserve, context // 4)):
        raise ContextOverflow(
            f"The prompt has {prompt} tokens, but the model's maximum context length is {context} "
            "tokens, the reply included. Shorten the prompt.",
            prompt_tokens=prompt,
            context_length=context,
            param=prompt_param(request),
        )
    elif length is None or (length > room and sampling.clamp):
        length = room
    elif length > room:
        raise ContextOverflow(
            f"The prompt has {prompt} tokens and the model's maximum context length is {context} "
            f"tokens, which leaves {room} for the reply, not {length}. Ask for fewer.",
            prompt_tokens=prompt,
            context_length=context,
            param="max_tokens",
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


def check_adapter(request: Request) -> None:
    """Left out with a warning, as other unknown fields are, one would give the wrong model."""
    for field in ADAPTER_FIELDS:
        if request.extra.get(field):
            message = "Name the adapter as the model; /v1/models lists those that the workers have."
            raise InvalidRequest(message, param=field)


def ignored(request: Request, info: WorkerInfo) -> list[str]:
    """Warnings of what the request asks for and a token-level worker does not get."""
    warnings = []
    for name in sorted(info.unsupported):
        asked = getattr(request.sampling, name)
        if name != "stop" and asked not in (None, (), {}, _NEUTRAL.get(name)):
            warnings.append(f"{name} was ignored: the {info.protocol} protocol cannot carry it")
    if unknown := [name for name in request.extra if name not in request.harmless]:
        warnings.append(f"unknown fields were ignored: {', '.join(unknown)}")
    return warnings


def prompt_param(request: Request) -> str:
    return "items" if request.raw is None else "raw"
