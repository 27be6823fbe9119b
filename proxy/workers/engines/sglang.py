"""What SGLang's three protocols share.

SGLang holds a grammar back for a thought only when a request asks it to, and ours never do.
"""

from collections.abc import Sequence
from typing import Any

from proxy.core.errors import WorkerFailed
from proxy.workers.adapter import Chunk, Job
from proxy.workers.engines import fields

Odds = Sequence[tuple[int, float | None]]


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
