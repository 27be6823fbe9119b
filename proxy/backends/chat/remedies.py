"""Refusals that asking differently can cure. They depend on an upstream's model and version, so
they cannot be known beforehand.

Each remedy takes a field away, or moves it one step towards that, so trying again has an end.
"""

import re
from dataclasses import replace

from proxy.backends.chat.dialects import SWITCHES
from proxy.backends.chat.dialects.ollama import CANNOT_THINK
from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.request import Json, Request

_LENGTHS = ("max_tokens", "max_completion_tokens")
_BUDGET = "thinking_token_budget"
_ABOUT_EFFORT = re.compile(r"reasoning.effort|(reasoning|think) value", re.IGNORECASE)
_NEAREST = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def remedy(body: Json, error: InvalidRequest, clamp: bool) -> Json | None:
    """The body to try next, if there is one. `clamp` lets `max_tokens` be given up."""
    message = error.message
    if "max_tokens" in body and "Use 'max_completion_tokens'" in message:
        return with_newer_length(body)
    if effort := body.get("reasoning_effort"):
        about_effort = _ABOUT_EFFORT.search(message)
        if about_effort and effort in _NEAREST:
            body = body | {"reasoning_effort": _NEAREST[effort]}
            # A switch that still said "off" would contradict the effort.
            if effort == "none" and (arguments := body.get("chat_template_kwargs")):
                body["chat_template_kwargs"] = _without(arguments, *SWITCHES)
            return body
        if about_effort or CANNOT_THINK in message:
            return _without(body, "reasoning_effort")
    about_length = isinstance(error, ContextOverflow) or any(name in message for name in _LENGTHS)
    return _without(body, *_LENGTHS) if clamp and about_length and body.keys() & _LENGTHS else None


def without_budget(request: Request, error: InvalidRequest) -> Request | None:
    """vLLM takes a budget only if it was started with a reasoning parser. It refuses inside the
    stream, which is too late for `remedy`."""
    if request.thinking.budget is None or _BUDGET not in error.message:
        return None
    thinking = replace(request.thinking, budget=None)
    return replace(request, thinking=thinking, extra=_without(request.extra, _BUDGET))


def with_newer_length(body: Json) -> Json:
    """OpenAI's reasoning models know only the newer name, and many servers only the older."""
    return {"max_completion_tokens" if k == "max_tokens" else k: v for k, v in body.items()}


def concessions(asked: Json, accepted: Json) -> list[str]:
    """Warnings for what the remedies gave up."""
    wanted, got = asked.get("reasoning_effort"), accepted.get("reasoning_effort")
    if wanted == got:
        return []
    instead = f"{got!r} was used" if got else "none was sent"
    return [f"the upstream refused the reasoning effort {wanted!r}, so {instead}"]


def _without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}
