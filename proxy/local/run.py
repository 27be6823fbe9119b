"""One output, made in short blocking steps, so that runs can take turns and stop at once."""

from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as pb

from proxy.core.errors import InvalidRequest
from proxy.local.model import LocalModel
from proxy.local.sampling import Sampler

PREFILL = 256
"""Prompt tokens read in one step."""


class Run:
    def __init__(self, model: LocalModel, request: Any, index: int) -> None:
        params = request.sampling_params
        prompt = list(request.tokenized.input_ids)
        if request.HasField("text"):
            prompt = model.tokenizer.encode(request.text)
        _check(request, len(prompt), model.context_length)

        self._model = model
        self._params = params
        self._sampler = Sampler(model, params, prompt, index)
        self._ids = prompt
        self._limit = min(
            params.max_tokens or model.context_length, model.context_length - len(prompt)
        )
        self._read, self._cache = model.resume(prompt)
        self.result = pb.GenerateComplete(
            prompt_tokens=len(prompt), cached_tokens=self._read, index=index
        )
        """All output so far. The run is over once it has a `finish_reason`."""

    def step(self) -> Any:
        """Return a chunk of one token, or None while the prompt is still being read."""
        ids = self._ids[self._read : self._read + PREFILL]
        # A failed pass leaves the cache half written, so it must not be kept.
        cache, self._cache = self._cache, None
        logits, self._cache = self._model.forward(ids, cache)
        self._read += len(ids)
        if self._read < len(self._ids):
            return None

        token, result = self._sampler.sample(logits), self.result
        chunk = pb.GenerateStreamChunk(
            token_ids=[token],
            prompt_tokens=result.prompt_tokens,
            completion_tokens=1,
            cached_tokens=result.cached_tokens,
            index=result.index,
        )
        if self._params.HasField("logprobs"):
            chunk.output_logprobs.CopyFrom(_logprobs(logits, token, self._params.logprobs))
            result.output_logprobs.MergeFrom(chunk.output_logprobs)
        self._ids.append(token)
        result.output_ids.append(token)
        result.completion_tokens += 1
        if self._stops_at(token):
            result.finish_reason = "stop"
        elif result.completion_tokens == self._limit:
            result.finish_reason = "length"
        return chunk

    def close(self) -> None:
        self._model.keep(self._ids[: self._read], self._cache)

    def _stops_at(self, token: int) -> bool:
        params, result = self._params, self.result
        if self._sampler.grammar_ended or (token in self._model.eos_ids and not params.ignore_eos):
            return True
        if token in params.stop_token_ids:
            result.matched_token_id = token
        elif params.stop and result.completion_tokens > params.min_tokens:
            text = self._model.tokenizer.decode(list(result.output_ids))
            if stop := next((stop for stop in params.stop if stop in text), None):
                result.matched_stop_str = stop
        return bool(result.HasField("matched_stop"))


def _check(request: Any, length: int, context_length: int) -> None:
    params = request.sampling_params
    if not length:
        raise InvalidRequest("the prompt is empty")
    if length >= context_length:
        raise InvalidRequest(
            f"the prompt has {length} tokens, and the maximum model length is {context_length}"
        )
    if params.HasField("max_tokens") and not params.max_tokens:
        raise InvalidRequest("max_tokens must be at least 1")
    for field, _ in (*request.ListFields(), *params.ListFields()):
        if field.name in ("mm_inputs", "media_refs", "prompt_logprobs", "truncate_prompt_tokens"):
            raise InvalidRequest(f"the embedded worker does not support {field.name}")


def _logprobs(logits: Any, token: int, alternatives: int) -> Any:
    """The model's own, before any sampling parameter or grammar, as vLLM reports them."""
    logprobs = logits.log_softmax(0)
    message = pb.OutputLogProbs(token_ids=[token], token_logprobs=[float(logprobs[token])])
    if alternatives:
        values, ids = logprobs.topk(alternatives)
        message.top_logprobs.add(values=values.tolist(), token_ids=ids.tolist())
    return message
