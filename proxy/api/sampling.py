"""The fields that every API takes: its own, or Chat Completions' as extensions."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from proxy.api.body import invalid
from proxy.api.piecewise import Piecewise
from proxy.api.serving import ServingBody
from proxy.core.events import Usage
from proxy.core.request import Constraint, Json, Sampling, new_sampling

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Length = Annotated[int, Meta(ge=0, lt=2**31)]
TokenId = Length
Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[list[_Stop], Meta(max_length=32)]
_Filled = Annotated[str, Meta(min_length=1)]
_MOST_SCHEMA_CHARS = 2**22


class _StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _JsonSchema(Struct):
    schema: Json
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _ResponseFormat(Struct):
    type: str
    json_schema: _JsonSchema | None = None
    format: Json | None = None


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: _Filled | None = None
    choice: Annotated[list[_Filled], Meta(min_length=1)] | None = None
    grammar: _Filled | None = None
    structural_tag: Json | str | None = None


class SharedBody(ServingBody, kw_only=True):
    model: str
    stream: bool = False
    stream_options: _StreamOptions | None = None
    n: Count = 1
    max_tokens: Count | None = None
    min_tokens: Length | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Fraction | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=100)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    stop: _Stop | Stops = ""
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=256)] = ()
    ignore_eos: bool = False
    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def tally(self) -> bool:
        options = self.stream_options
        return bool(self.stream and options and options.continuous_usage_stats)

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        return new_sampling(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            # A `top_p` of 0 keeps the best token alone, but engines refuse it or read it as 1.
            top_p=None if self.top_p is None else max(self.top_p, 1e-6),
            top_k=None if self.top_k is None else max(self.top_k, 0),
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            logit_bias=self.logit_bias or None,
            logprobs=logprobs,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )

    def constraint(self, own: Constraint | None = None) -> Constraint | None:
        """The one constraint asked for. `own` is what an API's own field asks."""
        asked = [own] if own else []
        if self.structured_outputs:
            asked += _structured(self.structured_outputs)
        if self.response_format and self.response_format.type != "text":
            asked.append(_response_format(self.response_format))
        if len(asked) > 1:
            raise invalid(asked[0].param, f"It cannot be combined with {asked[1].param}.")
        return asked[0] if asked else None


def _response_format(wire: _ResponseFormat) -> Constraint:
    param = "response_format"
    match wire:
        case _ResponseFormat(type="json_object"):
            return Constraint("json_object", None, param)
        case _ResponseFormat(type="json_schema", json_schema=_JsonSchema() as spec):
            return Constraint(
                "json_schema", spec.schema, param, bool(spec.strict), spec.name, spec.description
            )
        case _ResponseFormat(type="json_schema"):
            raise invalid(f"{param}.json_schema", "This field is required.")
        case _ResponseFormat(type="structural_tag", format=dict() as shape):
            return Constraint("structural_tag", {"type": wire.type, "format": shape}, param)
    raise invalid(f"{param}.type", "Use text, json_object, json_schema, or a tag with a format.")


def _structured(wire: _StructuredOutputs) -> list[Constraint]:
    asked = []
    for name in wire.__struct_fields__:
        value: Any = getattr(wire, name)
        if value is None or value is False:
            continue
        param = f"structured_outputs.{name}"
        if name in ("json", "structural_tag") and isinstance(value, str):
            if len(value) > _MOST_SCHEMA_CHARS:
                raise invalid(param, f"The string is over {_MOST_SCHEMA_CHARS} characters.")
            try:
                value = msgspec.convert(Piecewise().decode(value.encode()), Json)
            except (msgspec.DecodeError, RecursionError):
                raise invalid(param, "The string does not hold a JSON object.") from None
        kind: Any = "json_schema" if name == "json" else name
        asked.append(Constraint(kind, None if value is True else value, param))
    return asked


def usage_body(usages: dict[int, Usage], n: int) -> Json:
    """Sum the choices' usage. A prompt counts once, however many choices it has."""
    prompt = cached = completion = reasoning = 0
    for index, usage in usages.items():
        completion, reasoning = completion + usage.completion, reasoning + usage.reasoning
        if index % n == 0:
            prompt, cached = prompt + usage.prompt, cached + usage.cached
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
