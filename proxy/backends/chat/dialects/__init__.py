"""The ways in which chat upstreams differ: one row for each kind of server.

What shows only when an upstream refuses a request is in `remedies`.
"""

import msgspec

from proxy.backends.chat.dialects.dialect import SWITCHES, Dialect
from proxy.backends.chat.dialects.llamacpp import LLAMACPP
from proxy.backends.chat.dialects.ollama import OLLAMA
from proxy.workers.engines.fields import any_of

__all__ = ["DIALECTS", "SWITCHES", "Dialect"]

DIALECTS = {
    "openai": Dialect("This model's upstream", shows_schema=True),
    "lmstudio": Dialect("LM Studio", named_choice=False),
    "vllm": Dialect(
        "vLLM",
        {
            "regex": lambda pattern: {"structured_outputs": {"regex": pattern}},
            "choice": lambda options: {"structured_outputs": {"choice": options}},
            "grammar": lambda text: {"structured_outputs": {"grammar": text}},
            "structural_tag": lambda tag: {
                "structured_outputs": {"structural_tag": msgspec.json.encode(tag).decode()}
            },
        },
        any_name=True,
        engine_fields=True,
        budget="thinking_token_budget",
    ),
    "sglang": Dialect(
        "SGLang",
        {
            "regex": lambda pattern: {"regex": pattern},
            "choice": lambda options: {"regex": any_of(options)},
            "grammar": lambda text: {"ebnf": text},
            "structural_tag": lambda tag: {"response_format": tag | {"type": "structural_tag"}},
        },
        any_name=True,
        engine_fields=True,
    ),
    "llamacpp": LLAMACPP,
    "ollama": OLLAMA,
}
