"""How byte-level vocabularies cut text into words, which a GGUF file only names.

Each row has the patterns that are applied in turn, and the values of `tokenizer.ggml.pre` that are
known to mean them. The commonest come first, since a name that is not here tries them in order.
"""

from typing import NamedTuple


class Splitter(NamedTuple):
    patterns: tuple[str, ...]
    names: str
    whole_words: bool = False
    """A word that the vocabulary has is taken as it is, whatever the merges would make of it."""


_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
FROM_BYTE_LEVEL = {256 + n: b for n, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
"""Such vocabularies write the unprintable bytes as the characters from U+0100 on."""

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_CLASSIC = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_CASES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ASCII_CASES = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
"""What llama.cpp long had in their place: it ends a word at a combining mark."""
_NO_CASES = r"[\p{L}]", r"[\p{L}]"


def _words(digits: str, letter: str = r"\p{L}", signs: str = rf"{_SIGNS}[\r\n]*") -> str:
    return f"{_SUFFIX}|{_LEAD}{letter}+|{digits}|{signs}|{_SPACES}"


def _cased(
    digits: str, cases: tuple[str, ...], suffix: str = f"{_SUFFIX}?", tail: str = "/"
) -> str:
    upper, lower = cases
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}|{_SIGNS}[\r\n{tail}]*|{_SPACES}"


def _apart_from_han(cases: tuple[str, ...]) -> str:
    others = tuple(rf"{case[:-1]}&&[^\p{{Han}}]]" for case in cases)
    return r"[\p{Han}]+|" + _cased(_THREE, others, tail="")


KIMI_PATTERN = _apart_from_han(_CASES)
_BY_SCRIPT = (
    _THREE,
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)

SPLITTERS = (
    Splitter((_words(_ONE),), "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 megrez"),
    Splitter((_words(_THREE),), "llama3 llama-v3 llama-bpe falcon3 falcon-h1 lfm2 glm4 glm5", True),
    Splitter((_words(_THREE),), "dbrx smaug-bpe chatglm-bpe glm4"),
    Splitter((_words(_ONE, r"[\p{L}\p{M}]", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),), "qwen35"),
    *(
        row
        for cases in (_CASES, _ASCII_CASES)
        for row in (
            Splitter((_cased(_THREE, cases),), "gpt-4o llama4 minimax-m2"),
            Splitter((_cased(_ONE, cases, suffix=""),), "tekken pixtral", True),
        )
    ),
    Splitter(_BY_SCRIPT, "deepseek-v3 hunyuan-dense"),
    Splitter((KIMI_PATTERN,), "kimi-k2"),
    Splitter((_apart_from_han(_NO_CASES),), "kimi-k2"),
    Splitter((_CLASSIC,), "gpt-2 phi-2 mpt olmo jais exaone4"),
    Splitter((_ONE, _CLASSIC), "smollm starcoder refact command-r codeshell exaone"),
    Splitter((_words(_ONE, signs=_SIGNS),), "seed-coder"),
    Splitter((r"[\p{P}$+<=>^~|`]+", _CLASSIC, "[0-9]{3}"), "falcon"),
    Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[ࠀ-龥가-퟿]+", _ONE), "deepseek-coder"),
    Splitter((r"[\p{P}$+<=>^~|]+", _CLASSIC, r"\p{N}+", "[0-9]{3}"), "default"),
)
