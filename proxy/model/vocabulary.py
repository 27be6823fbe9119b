"""Reads a model's vocabulary with whichever library fits its files.

This is the only module that knows `tokenizers` 1.x from 0.2x, and either from `tiktoken`. Every
encoder here may be called from several threads, and frees the GIL while it works.
"""

import base64
import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import msgspec
import tokenizers

from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.model.files import ModelFiles
from proxy.model.gguf.splitters import FROM_BYTE_LEVEL, KIMI_PATTERN
from proxy.model.literals import any_of
from proxy.model.merges import shrink


@dataclass(frozen=True, slots=True)
class Added:
    """A token that is found in text before the text is cut into pieces."""

    text: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    contextual: bool = False
    """Whether it matches depends on the text around it."""
    learned: bool = False
    """The base vocabulary has it too."""


class Vocabulary(Protocol):
    size: int
    added: dict[int, Added]

    def encode(self, text: str, framed: bool) -> list[int]:
        """`framed` adds what the model expects around a document, such as a first token."""

    def spell(self, text: str, first: bool) -> list[int]:
        """Encode without looking for added tokens. `first` says that nothing comes before."""

    def piece(self, id: int) -> bytes:
        """The bytes of a token of the base vocabulary."""


def load_vocabulary(files: ModelFiles) -> Vocabulary:
    readers: dict[str, Callable[[Path, ModelFiles], Vocabulary]] = {
        "tokenizer.json": lambda path, files: HuggingFace(path.read_bytes(), files),
        "tiktoken.model": _read_tiktoken,
        "tekken.json": _read_tekken,
    }
    for name, read in readers.items():
        if (path := files.folder / name).is_file():
            try:
                return read(path, files)
            except ConfigError:
                raise
            except Exception as error:  # tokenizers 0.2x raises the base class
                raise ConfigError(f"cannot read {name} of {files.source}: {error}") from error
    raise ConfigError(
        f"{files.source} has none of {', '.join(readers)}; "
        "set `tokenizer` to a hub id or a folder that has one"
    )


_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class HuggingFace:
    def __init__(self, document: bytes, files: ModelFiles) -> None:
        library: Any = tokenizers
        head = msgspec.json.decode(document, type=_Head)
        self._decoder = json.dumps(head.decoder)
        parts: dict[str, Any] = msgspec.json.decode(document, type=dict[str, msgspec.Raw])
        if splitter := _splitter_in_transformers(head, files):
            parts |= {"normalizer": None, "pre_tokenizer": splitter}
            head.normalizer = None
        if "model" in parts:
            parts["model"] = shrink(parts["model"])
        document = msgspec.json.encode(parts)
        del parts
        listed = {entry["id"]: entry for entry in head.added_tokens}
        # transformers also adds the tokens that only the configuration lists or names.
        configured = {id: entry for id, entry in files.added_tokens.items() if id not in listed}
        known = {entry["content"] for entry in (listed | configured).values()}
        configured |= _find(document, {*files.named_tokens.values()} - known)
        entries = dict(sorted((listed | configured).items()))
        spec = library.Tokenizer.from_str(document.decode())
        del document
        # Only 1.x has `compile`, and only its compiled form can be asked about tokens.
        modern = hasattr(spec, "compile")

        def token(entry: Json, **changes: bool) -> Any:
            flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
            return library.AddedToken(entry["content"], **flags | changes)

        # SentencePiece puts a space before the first piece only. Text that follows this
        # unguessable token is not first.
        self._anchor = secrets.token_hex(16)
        anchor = library.AddedToken(self._anchor, normalized=False)
        self._encode: Callable[[str, bool], Any]
        self._spell: Callable[[str], Any]
        if modern:
            spec.padding = spec.truncation = None
            # `encode_special_tokens` spells out only the tokens that are flagged special.
            spec.add_tokens([*(token(entry, special=True) for entry in entries.values()), anchor])
            self._tokenizer = full = spec.compile()
            self.size = full.token_to_id(self._anchor)
            self._encode = lambda text, framed: full.encode(text, add_special_tokens=framed)
            self._spell = lambda text: full.encode(
                text, add_special_tokens=False, encode_special_tokens=True
            )
        else:
            spec.no_padding()
            spec.no_truncation()
            spec.add_tokens([token(entries[id]) for id in sorted(configured)])
            self._tokenizer = full = spec
            self.size = full.get_vocab_size()
            bare = library.Tokenizer(full.model)
            bare.normalizer, bare.pre_tokenizer = full.normalizer, full.pre_tokenizer
            bare.add_tokens([anchor])
            # `encode` holds the GIL; the batch form does not.
            self._encode = lambda text, framed: full.encode_batch_fast(
                [text], add_special_tokens=framed
            )[0]
            self._spell = lambda text: bare.encode_batch_fast([text], add_special_tokens=False)[0]

        base = full.get_vocab_size(with_added_tokens=False)
        normalizes = bool(head.normalizer) and head.normalizer.get("normalizers") != []
        self.added = {
            (id := full.token_to_id(entry["content"])): Added(
                entry["content"],
                special=entry.get("special", False),
                lstrip=entry.get("lstrip", False),
                rstrip=entry.get("rstrip", False),
                contextual=bool(
                    entry.get("single_word") or (normalizes and entry.get("normalized"))
                ),
                learned=id < base,
            )
            for entry in entries.values()
        }

    def encode(self, text: str, framed: bool) -> list[int]:
        ids: list[int] = self._encode(text, framed).ids
        return ids

    def spell(self, text: str, first: bool) -> list[int]:
        ids: list[int] = self._spell(text if first else self._anchor + text).ids
        return ids if first else ids[1:]

    def piece(self, id: int) -> bytes:
        token: str = self._tokenizer.id_to_token(id) or ""
        if "ByteLevel" in self._decoder:
            try:
                return token.translate(FROM_BYTE_LEVEL).encode("latin-1")
            except UnicodeEncodeError:
                return token.encode()
        if "ByteFallback" in self._decoder and (byte := _BYTE_FALLBACK.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders trim the start of a text, so a token shows its whole self only in second place.
        once, twice = (self._tokenizer.decode([id] * count) for count in (1, 2))
        return str(twice[len(once) :]).encode()


class _Head(msgspec.Struct):
    """The small parts of tokenizer.json."""

    added_tokens: list[Json] = []
    normalizer: Any = None
    pre_tokenizer: Any = None
    decoder: Any = None


def _find(document: bytes, texts: set[str]) -> dict[int, Json]:
    """Those of `texts` that the base vocabulary has, as special tokens."""
    vocab = msgspec.json.decode(document)["model"]["vocab"] if texts else {}
    ids = vocab if isinstance(vocab, dict) else {pair[0]: id for id, pair in enumerate(vocab)}
    flags = {"special": True, "normalized": False}
    return {ids[text]: {"content": text, **flags} for text in texts if text in ids}


def _splitter_in_transformers(head: _Head, files: ModelFiles) -> Json | None:
    """transformers 5 builds some classes' pre-tokenizers itself, whatever tokenizer.json says."""
    family = str(files.tokenizer.get("tokenizer_class"))
    if family.startswith("LlamaTokenizer") and "ByteFallback" in str(head.decoder):
        scheme = "always" if files.tokenizer.get("legacy") else "first"
        scheme = "never" if files.tokenizer.get("add_prefix_space") is False else scheme
        return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    # SmolLM2 loses its splitting of digits, which changes the spaces before a number.
    steps: list[Json] = (head.pre_tokenizer or {}).get("pretokenizers", [])
    if family.startswith("GPT2Tokenizer") and [s["type"] for s in steps] == ["Digits", "ByteLevel"]:
        return steps[1]
    return None


class _Tiktoken:
    def __init__(
        self, pattern: str, ranks: dict[bytes, int], added: dict[int, Added], first: list[int]
    ) -> None:
        try:
            import tiktoken
        except ImportError:
            raise ConfigError(
                "this model's tokenizer needs the tiktoken extra: pip install tiktoken"
            ) from None
        self.added = added
        self._first = first
        self._ids = {token.text: id for id, token in added.items()}
        self._split = re.compile(f"({any_of(self._ids)})").split
        self._encoding = tiktoken.Encoding(
            "model", pat_str=pattern, mergeable_ranks=ranks, special_tokens={}
        )
        self.size = max([self._encoding.max_token_value, *added]) + 1

    def encode(self, text: str, framed: bool) -> list[int]:
        ids = list(self._first) if framed else []
        for index, part in enumerate(self._split(text)):
            ids += [self._ids[part]] if index % 2 else self.spell(part, False)
        return ids

    def spell(self, text: str, first: bool) -> list[int]:
        ids: list[int] = []
        start = 0
        for run in _LONG_RUN.finditer(text) if len(text) > _MAX_RUN else ():
            for cut in range(run.start() + _MAX_RUN, run.end(), _MAX_RUN):
                ids += self._encoding.encode_ordinary(text[start:cut])
                start = cut
        return ids + self._encoding.encode_ordinary(text[start:])

    def piece(self, id: int) -> bytes:
        try:
            return self._encoding.decode_single_token_bytes(id)
        except KeyError:
            return b""


# tiktoken's matcher overflows its stack on longer runs. Kimi's own tokenizer cuts them here too.
_MAX_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_MAX_RUN},}}|(?<!\S)\S{{{_MAX_RUN},}}")

_KIMI_RESERVED = 256


def _read_tiktoken(path: Path, files: ModelFiles) -> Vocabulary:
    lines = (line.split() for line in path.read_bytes().splitlines() if line)
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    reserved = range(len(ranks), len(ranks) + _KIMI_RESERVED)
    added = {id: Added(f"<|reserved_token_{id}|>") for id in reserved} | {
        id: Added(entry["content"], entry.get("special", False))
        for id, entry in files.added_tokens.items()
    }
    # The file holds no pattern, and the models that ship one under this name use Kimi's.
    return _Tiktoken(KIMI_PATTERN, ranks, added, first=[])


# Early tekken files do not list their control tokens.
_TEKKEN_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def _read_tekken(path: Path, files: ModelFiles) -> Vocabulary:
    tekken = msgspec.json.decode(path.read_bytes())
    config = tekken["config"]
    reserved = config["default_num_special_tokens"]
    names = {entry["rank"]: entry["token_str"] for entry in tekken.get("special_tokens") or ()}
    names = names or dict(enumerate(_TEKKEN_TOKENS.split()))
    added = {id: Added(names.get(id, f"<SPECIAL_{id}>")) for id in range(reserved)}
    ranks = {
        base64.b64decode(entry["token_bytes"]): entry["rank"] + reserved
        for entry in tekken["vocab"][: config["default_vocab_size"] - reserved]
    }
    first = [id for id, name in names.items() if name == "<s>"]
    return _Tiktoken(config["pattern"], ranks, added, first)
