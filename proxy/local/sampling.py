"""From logits to one token, with vLLM's order of steps and its meaning of each parameter.

On the wire a number that was not set is 0, which turns its step off.
"""

import json
import math
from typing import Any

import torch
import xgrammar

from proxy.core.errors import InvalidRequest
from proxy.local.model import LocalModel

RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0, 1e6),
    "logprobs": (0, 20),
    "n": (0, 32),
}


class Sampler:
    """Samples one output. `params` is the protocol's `SamplingParams`."""

    def __init__(self, model: LocalModel, params: Any, prompt: list[int], index: int) -> None:
        for name, (low, high) in RANGES.items():
            if not low <= getattr(params, name) <= high:
                raise InvalidRequest(f"{name} must be between {low} and {high:g}")
        for name, ids in (
            ("the prompt", prompt),
            ("logit_bias", params.logit_bias),
            ("stop_token_ids", params.stop_token_ids),
        ):
            if not all(0 <= token < model.vocab_size for token in ids):
                raise InvalidRequest(f"{name} has a token id that is out of vocabulary")

        self._params = params
        self._stops = [*params.stop_token_ids, *model.eos_ids]
        self._matcher = _matcher(model.compiler, params)
        self.grammar_ended = False
        self._mask = xgrammar.allocate_token_bitmask(1, model.vocab_size)
        self._counts = torch.zeros(model.vocab_size)
        self._in_prompt = torch.zeros(model.vocab_size, dtype=torch.bool)
        self._in_prompt[prompt] = True
        self._bias = torch.zeros(model.vocab_size)
        self._bias[list(params.logit_bias)] = torch.tensor(list(params.logit_bias.values()))
        self._random = torch.Generator()
        if params.HasField("seed"):
            self._random.manual_seed(params.seed + index)
        else:
            self._random.seed()

    def sample(self, logits: torch.Tensor) -> int:
        token = self._draw(self._constrain(self._penalize(logits + self._bias)))
        self._counts[token] += 1
        if self._matcher is not None:
            self._matcher.accept_token(token)
            self.grammar_ended = self._matcher.is_terminated()
        return token

    def _penalize(self, logits: torch.Tensor) -> torch.Tensor:
        params, written = self._params, self._counts > 0
        if penalty := params.repetition_penalty:
            lowered = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(written | self._in_prompt, lowered, logits)
        return logits - params.frequency_penalty * self._counts - params.presence_penalty * written

    def _constrain(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.nan_to_num()
        if self._matcher is not None and self._matcher.fill_next_token_bitmask(self._mask):
            xgrammar.apply_token_bitmask_inplace(logits[None], self._mask)
        if self._counts.sum() < self._params.min_tokens:
            unstopped = logits.index_fill(0, torch.tensor(self._stops), -math.inf)
            if unstopped.max() > -math.inf:  # Otherwise the grammar allows only the end.
                logits = unstopped
        if logits.max() == -math.inf:
            raise InvalidRequest("the grammar allows no token here")
        return logits

    def _draw(self, logits: torch.Tensor) -> int:
        params = self._params
        temperature = params.temperature if params.HasField("temperature") else 1.0
        if temperature < 1e-5:
            return int(logits.argmax())
        odds, tokens = ((logits - logits.max()) / temperature).softmax(0).sort(descending=True)
        odds = odds[odds >= params.min_p * odds[0]][: params.top_k or None]
        if 0 < params.top_p < 1:
            odds = odds[odds.cumsum(0) - odds < params.top_p * odds.sum()]
        return int(tokens[torch.multinomial(odds, 1, generator=self._random)])


def _matcher(compiler: Any, params: Any) -> Any:
    kind = params.WhichOneof("constraint")
    try:
        match kind:
            case "json_schema":
                grammar = compiler.compile_json_schema(params.json_schema)
            case "json_object" if params.json_object:
                grammar = compiler.compile_json_schema('{"type": "object"}')
            case "regex":
                grammar = compiler.compile_regex(params.regex)
            case "grammar":
                grammar = compiler.compile_grammar(params.grammar)
            case "structural_tag":
                grammar = compiler.compile_structural_tag(params.structural_tag)
            case "choice":
                texts = [{"type": "const_string", "value": text} for text in params.choice.choices]
                tag = {"type": "structural_tag", "format": {"type": "or", "elements": texts}}
                grammar = compiler.compile_structural_tag(json.dumps(tag))
            case _:
                return None
    except (RuntimeError, ValueError) as error:
        raise InvalidRequest(f"the {kind} constraint is not a valid grammar: {error}") from None
    return xgrammar.GrammarMatcher(grammar)
