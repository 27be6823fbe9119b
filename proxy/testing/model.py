"""A model folder without weights: enough for the proxy to render, tokenize and parse."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TEMPLATE = r"""
{%- set lead = messages[0] if messages and messages[0].role == 'system' else none -%}
{%- if lead or tools -%}
    {{- '<|im_start|>system\n' ~ (lead.content if lead else '') -}}
    {%- if tools -%}
        {{- ('\n\n' if lead else '') ~ '<tools>\n' -}}
        {%- for tool in tools -%}{{- tool | tojson ~ '\n' -}}{%- endfor -%}
        {{- '</tools>\nCall a tool like this:\n<tool_call>\n' -}}
        {{- '{"name": <name>, "arguments": <object>}\n</tool_call>' -}}
    {%- endif -%}
    {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if lead else messages) -%}
    {%- if message.role == 'tool' -%}
        {{- '<|im_start|>user\n<tool_response>\n' ~ message.content ~ '\n</tool_response>' -}}
    {%- else -%}
        {{- '<|im_start|>' ~ message.role ~ '\n' -}}
        {%- if message.reasoning_content -%}
            {{- '<think>\n' ~ message.reasoning_content ~ '\n</think>\n\n' -}}
        {%- endif -%}
        {{- message.content or '' -}}
        {%- for call in message.tool_calls or [] -%}
            {%- set arguments = call.function.arguments -%}
            {{- '\n' if message.content or not loop.first else '' -}}
            {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' -}}
            {{- (arguments if arguments is string else arguments | tojson) ~ '}\n</tool_call>' -}}
        {%- endfor -%}
    {%- endif -%}
    {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
    {%- if enable_thinking is false -%}{{- '<think>\n\n</think>\n\n' -}}{%- endif -%}
{%- endif -%}
""".strip()
_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def write_model(
    folder: Path | str,
    *,
    template: str = TEMPLATE,
    tokens: Sequence[str] = TOKENS,
    special: Sequence[str] = (),
    eos: str = "<|im_end|>",
    context_length: int = 32768,
    sampling: Mapping[str, float] | None = None,
) -> Path:
    """Write a tokenizer in which each byte is the token of that number, and its configuration.

    `tokens` and `special` become single tokens, the latter marked special like ChatML's own. The
    default template writes `qwen` tool calls and `qwen3` thoughts. `sampling` is the model's
    defaults. Returns the folder.
    """
    specials = dict.fromkeys([*_CHATML, eos, *special])
    added = {text: 256 + at for at, text in enumerate({**specials, **dict.fromkeys(tokens)})}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    step = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": True,
    }
    files = {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": text, "special": text in specials, **flags}
                for text, token in added.items()
            ],
            "pre_tokenizer": step,
            "decoder": step,
            "model": {"type": "BPE", "vocab": _alphabet(), "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": eos,
            "pad_token": _CHATML[0],
            "model_max_length": context_length,
        },
        "config.json": {"max_position_embeddings": context_length, "vocab_size": 256 + len(added)},
        "generation_config.json": {"eos_token_id": added[eos], **(sampling or {})},
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def _alphabet() -> dict[str, int]:
    """Byte-level BPE spells the bytes that do not print as the characters from U+0100 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return {chr(256 + hidden.index(b) if b in hidden else b): b for b in range(256)}
