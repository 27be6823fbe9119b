"""What SGLang's adapters share: `sglang_grpc`, `sglang_http`, `sglang_native` and its chat API's.

SGLang holds a grammar back for a thought only when a request asks it to, and ours never do.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.core.request import Json, Serving
from proxy.workers.adapter import Chunk, Job, Launch
from proxy.workers.engines import fields
from proxy.workers.engines.base import (
    TEXT_ONLY,
    stated,
)
from proxy.workers.transport.http import HttpTransport

Odds = Sequence[tuple[int, float | None]]
SEED = frozenset({"seed"})


def sampling_params(job: Job, ebnf: str = "ebnf") -> dict[str, Any]:
    """The parameters that are plain values in every protocol. `ebnf` is that grammar's field."""
    sampling = job.sampling
    params = {
        # One protocol reads a missing temperature as 0.
        "temperature": 1.0,
        "n": 1,
        "ignore_eos": sampling.ignore_eos,
        "skip_special_tokens": False,
        "no_stop_trim": True,
        **fields.given(
            sampling, *fields.COMMON, max_new_tokens="max_tokens", min_new_tokens="min_tokens"
        ),
    }
    params["top_k"] = params.get("top_k") or -1
    if job.grammar:
        grammar = fields.basic(job.grammar)
        params[ebnf if grammar.kind == "grammar" else grammar.kind] = grammar.value
    return params


def logit_bias(job: Job) -> dict[str, float]:
    return {str(token): bias for token, bias in (job.sampling.logit_bias or {}).items()}


def logprob_options(job: Job) -> dict[str, Any]:
    count = job.sampling.logprobs
    # A start of 0 would have the prompt's logprobs computed too, past the prefix cache.
    return {
        "return_logprob": count is not None,
        "top_logprobs_num": count or 0,
        "logprob_start_len": -1,
    }


def serving_fields(serving: Serving, lora: str | None) -> Json:
    """SGLang answers any `model` with its base. Older releases know a salt only as `extra_key`."""
    given = {"lora_path": serving.adapter or lora, "priority": serving.priority}
    given |= {"cache_salt": serving.salt, "extra_key": serving.salt}
    return {key: value for key, value in given.items() if value is not None}


class Frames:
    """Finds what is new in frames that hold all the output or only the latest, by a server flag."""

    def __init__(self, job: Job) -> None:
        self.alternatives = job.sampling.logprobs
        self._seen = 0

    def take(self, total: int, ids: Sequence[int]) -> Chunk:
        new, self._seen = max(total - self._seen, 0), max(total, self._seen)
        if new > len(ids):
            raise WorkerFailed("The worker left token ids out of its stream.")
        return Chunk(ids[len(ids) - new :])

    def add_logprobs(self, chunk: Chunk, chosen: Odds, tops: Sequence[Odds]) -> None:
        """`chosen` and `tops` are those of the chunk's ids."""
        rows = iter(tops)
        chunk.logprobs = [
            fields.logprob(token, value, next(rows, ()), self.alternatives or 0)
            for token, value in chosen
        ]


class Flags(msgspec.Struct):
    """The server's arguments, which HTTP and the gRPC of 0.5 report alike."""

    chat_template: str | None = None
    default_chat_template_kwargs: dict[str, Any] | None = None
    grammar_backend: str | None = None
    lora_paths: Any = None

    @property
    def launch(self) -> Launch:
        backend = "guidance" if self.grammar_backend == "llguidance" else self.grammar_backend
        return Launch(self.chat_template, None, self.default_chat_template_kwargs or {}, backend)


def lora_names(listed: Iterable[Any]) -> list[str]:
    return [card.id for card in listed if card.parent]


INFO = ("/server_info", "/get_server_info", "/model_info", "/get_model_info")
"""Where its versions tell of their model."""


class _Model(msgspec.Struct):
    has_image_understanding: bool | None = None


async def blindness(transport: HttpTransport) -> str | None:
    """A text model would answer as if it had been sent no image."""
    with suppress(WorkerFailed, InvalidRequest):
        if (await stated(transport, _Model, *INFO[2:])).has_image_understanding is False:
            return TEXT_ONLY
    return None


def unseeded(version: str, speculative: str | None, deterministic: bool) -> frozenset[str]:
    """0.5 uses a seed only in its deterministic mode. 1.0 needs that mode only to speculate."""
    ignored = not deterministic and (speculative or version.startswith("0."))
    return SEED if ignored else frozenset()
