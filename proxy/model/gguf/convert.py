"""A GGUF header, as the JSON files that the model's folder would have."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.model.gguf.header import read_header
from proxy.model.gguf.splitters import SPLITTERS
from proxy.model.sample import Sample

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
PREFIX = "tokenizer.ggml."
_ENDS = ("eos", "eot", "eom")
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


class Gguf:
    def __init__(self, path: Path, header: Json | None = None) -> None:
        self.path = path
        self._header = header or read_header(path)
        self._own = _under(PREFIX, self._header)
        self._tokens: list[str] = self._own.get("tokens", [])
        self.size = len(self._tokens)
        if not self._tokens:
            raise ConfigError(f"{path} has no vocabulary; of a split model, name the first part")
        self._ids: dict[str, int] = {
            name: id
            for name in (*_NAMED, *_ENDS)
            if (id := self._own.get(f"{name}_token_id", -1)) in range(self.size)
        }
        self.splitter_name: str = self._own.get("pre") or "default"

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(msgspec.json.encode(self._own)).digest()

    def settings(self) -> dict[str, Json]:
        """The small files, by their names."""
        length = self._header.get(f"{self._header.get('general.architecture')}.context_length")
        ends = [self._ids[name] for name in _ENDS if name in self._ids]
        named = {key: self._tokens[self._ids[n]] for n, key in _NAMED.items() if n in self._ids}
        templates = _under("tokenizer.chat_template.", self._header)
        if default := self._header.get("tokenizer.chat_template"):
            templates["default"] = default
        return {
            "config.json": {"max_position_embeddings": length, "eos_token_id": ends},
            "tokenizer_config.json": {**named, "chat_template": templates},
        }

    def narrowed(self, sample: Sample) -> tuple["Gguf", Sample]:
        """With only the tokens that could occur in `sample`. Such a tokenizer is built at once."""
        text = "".join(self._tokens[id] for id in sample.ids)
        kept = [
            id
            for id, token in enumerate(self._tokens)
            if len(token) == 1 or token in text or token.startswith("<0x")
        ]
        moved = {old: new for new, old in enumerate(kept)}
        own: Json = self._own | {
            f"{name}_token_id": moved.get(id, -1) for name, id in self._ids.items()
        }
        for key in own.keys() & {"tokens", "token_type", "scores"}:
            own[key] = [own[key][id] for id in kept]
        if "merges" in own:
            tokens = {*own["tokens"]}
            own["merges"] = [m for m in own["merges"] if "".join(_halves(m)) in tokens]
        header = {PREFIX + key: value for key, value in own.items()}
        return Gguf(self.path, header), Sample(
            sample.text, tuple(map(moved.__getitem__, sample.ids))
        )

    def tokenizers(self, sample: Sample | None) -> Iterator[Json]:
        """Each tokenizer.json that the header may stand for, the likeliest first.

        Without a `sample` to choose by, only those that the header names.
        """
        kind = self._own.get("model")
        if kind not in ("gpt2", "llama", "gemma4"):
            raise ValueError(f"its kind, {kind!r}, is neither byte-level BPE nor SentencePiece")
        types = list(self._own.get("token_type") or [NORMAL] * self.size)
        for name in self._ids.keys() & {"bos", *_ENDS}:
            types[self._ids[name]] = CONTROL
        # As in the original, the learned tokens are followed by added ones, and then by padding.
        learned = max(id for id, type in enumerate(types) if type in (NORMAL, BYTE)) + 1
        size = max(id for id, type in enumerate(types) if type != UNUSED) + 1
        vocab = {token: id for id, token in enumerate(self._tokens[:learned])}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added = [
            {"id": id, "content": self._tokens[id], "special": type != USER_DEFINED, **flags}
            for id, type in enumerate(types[:size])
            if id >= learned or type in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
        model = {"type": "BPE", "vocab": vocab, "merges": self._merges(vocab)}
        shared = {"version": "1.0", "added_tokens": added, "post_processor": self._frame(sample)}
        if kind == "gpt2":
            return (shared | parts for parts in self._byte_level(model, guess=sample is not None))
        return (shared | parts for parts in self._by_pieces(model, added))

    def _byte_level(self, model: Json, guess: bool) -> Iterator[Json]:
        named = [row for row in SPLITTERS if self.splitter_name in row.names.split()]
        for row in dict.fromkeys([*named, *SPLITTERS] if guess else named):
            split = {"type": "Split", "behavior": "Isolated", "invert": False}
            steps = [split | {"pattern": {"Regex": pattern}} for pattern in row.patterns]
            yield {
                "model": model | {"ignore_merges": row.whole_words},
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*steps, _BYTES]},
                "decoder": _BYTES,
            }

    def _by_pieces(self, model: Json, added: list[Json]) -> Iterator[Json]:
        """SentencePiece writes a space as `▁`, and may put one before each stretch of text."""
        prefixed = self._own.get("add_space_prefix", self._own["model"] == "llama")
        steps = [{"type": "Prepend", "prepend": "▁"}] * prefixed + [_replace(" ", "▁")]
        decoders = [_replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        parts = {
            "model": model | {"byte_fallback": True},
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }
        yield parts
        # The header does not tell when a turn's markers swallow the spaces after them.
        plain = ("<unk>", "<s>", "<|endoftext|>")
        yield parts | {"added_tokens": [t | {"rstrip": t["content"] not in plain} for t in added]}

    def _merges(self, vocab: dict[str, int]) -> Sequence[tuple[str, str]]:
        if self._own.get("merges") and self._own["model"] != "llama":
            return [*map(_halves, self._own["merges"])]
        # Without a list, whichever two neighbours make the token with the best score are joined.
        scores = self._own.get("scores") or range(0, -self.size, -1)
        return [
            (token[:cut], token[cut:])
            for token in sorted(vocab, key=lambda token: (-scores[vocab[token]], -len(token)))
            for cut in reversed(range(1, len(token)))
            if token[:cut] in vocab and token[cut:] in vocab
        ]

    def _frame(self, sample: Sample | None) -> Json | None:
        """llama.cpp has rules of its own for the first token, so its sample counts for more."""
        first = self._ids.get("bos")
        wanted = self._own.get("add_bos_token", self._own["model"] != "gpt2")
        if first is None or not (sample.ids[0] == first if sample else wanted):
            return None
        token = self._tokens[first]
        parts = [{"SpecialToken": {"id": token, "type_id": 0}}]
        parts += [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
        return {
            "type": "TemplateProcessing",
            "single": parts[:2],
            "pair": parts,
            "special_tokens": {token: {"id": token, "ids": [first], "tokens": [token]}},
        }


def _under(prefix: str, header: Json) -> Json:
    return {key[len(prefix) :]: value for key, value in header.items() if key.startswith(prefix)}


def _halves(merge: str) -> tuple[str, str]:
    cut = merge.index(" ", 1)  # A token can be a space, but not be empty.
    return merge[:cut], merge[cut + 1 :]


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
