"""Knows a refusal for length, which each engine and version words in its own way."""

import re

from proxy.core.errors import ContextOverflow

_ABOUT_LENGTH = re.compile(
    r"context.(length|size|window|limit)|maximum model length|max_(model|seq)_len"
    r"|(input|prompt) (length|tokens|is|\().{0,60}(exceed|too long)|at least 1, got -\d"
)
_CONTEXT = re.compile(
    r"(?:(?:context|model|allowed|input|sequence) (?:length|size|window)|limit|max_\w+_len"
    r"|max_(?:num|total)_tokens|n_ctx)(?: is| of)?(?: only)?[ (=]+(\d+)\b(?![^.]*exceed)"
)
_PROMPT = re.compile(
    r"(?:(?:input|prompt|request)(?: length(?: of)?)? \(?(?:length )?|n_prompt_tokens="
    r"|resulted in )(\d+)|(\d+) (?:input tokens(?!\))|(?:tokens )?(?:in|from|of) (?:the|your|text))"
)


def overflow(message: str) -> ContextOverflow | None:
    """The error for a worker's `message`, with the counts that it states, if it is about length."""
    text = message.lower()
    if not _ABOUT_LENGTH.search(text):
        return None
    prompt, context = _count(_PROMPT, text), _count(_CONTEXT, text)
    # OpenAI counts the tools apart from the messages, though both are prompt.
    if parts := re.search(r"requested (\d+) tokens \(.*?(\d+) (?:in|for) the completion", text):
        prompt = int(parts[1]) - int(parts[2])
    fits = prompt < context if prompt and context else "cannot be greater than" in text
    return ContextOverflow(
        message,
        prompt_tokens=prompt,
        context_length=context,
        param="max_tokens" if fits else "items",
    )


def _count(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return int(found[found.lastindex or 0]) if found else None
