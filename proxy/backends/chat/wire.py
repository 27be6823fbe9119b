"""The fields that we read in an upstream's chunks. Any of them may be absent or null."""

from typing import Any

from msgspec import Struct, json


class Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class CallPart(Struct):
    index: int | None = None
    id: str | None = None
    function: Function | None = None


class ContentPart(Struct):
    """Mistral's API sends content as parts, with the thought inside one."""

    text: str | None = None
    thinking: "list[ContentPart] | str | None" = None


class Delta(Struct):
    content: str | list[ContentPart] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[CallPart] | None = None


class Token(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[Token] | None" = None


class Odds(Struct):
    content: list[Token] | None = None
    # A completion's form: three parallel lists.
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float] | None] | None = None


class UpdateChoice(Struct):
    delta: Delta | None = None
    text: str | None = None
    logprobs: Odds | None = None
    finish_reason: str | None = None
    stop_reason: Any = None
    """vLLM's name for the stop string or id that matched."""
    matched_stop: Any = None
    """SGLang's."""


class Details(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Counts(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    reasoning_tokens: int | None = None
    """Where SGLang puts them."""


class Update(Struct):
    choices: list[UpdateChoice] | None = None
    usage: Counts | None = None
    error: Any = None
    object: str | None = None


decode = json.Decoder(Update).decode
document = json.decode
