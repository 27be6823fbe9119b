"""The small files of a model, from a folder, the hub or a GGUF header. Weights are never read."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from proxy.config.text import read_text
from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.model.gguf.convert import Gguf
from proxy.model.gguf.recover import RECOVERED

_VOCABULARIES = ("tokenizer.json", "tiktoken.model", "tekken.json")
_WANTED = [
    *_VOCABULARIES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
]


class ModelFiles:
    def __init__(self, source: str) -> None:
        self.source = source
        path = Path(source)
        single = path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())
        self.gguf = Gguf(path) if single else None
        if (path / RECOVERED).is_file():
            header = msgspec.json.decode((path / RECOVERED).read_bytes())
            self.gguf = Gguf(Path(header["general.name"]), header)
        self._converted = self.gguf.settings() if self.gguf else {}
        self.folder = path if single or path.is_dir() else _download(source)
        self.config = self._json("config.json")
        self.generation = self._json("generation_config.json")
        self.tokenizer = self._json("tokenizer_config.json")

    @property
    def added_tokens(self) -> dict[int, Json]:
        listed = self.tokenizer.get("added_tokens_decoder") or {}
        return {int(id): entry for id, entry in listed.items()}

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token` and its kin, which templates read as variables."""
        extra = self.tokenizer.get("extra_special_tokens")
        named = self._json("special_tokens_map.json") | self.tokenizer
        named |= extra if isinstance(extra, dict) else {}
        texts = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in named.items()
            if name.endswith("_token")
        }
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    @property
    def digest(self) -> bytes:
        """The same for two sets of files only if their vocabularies are."""
        if self.gguf:
            return self.gguf.digest
        digest = hashlib.sha256(repr((self.added_tokens, self.named_tokens)).encode())
        for name in _VOCABULARIES:
            if (path := self.folder / name).is_file():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    @property
    def templates(self) -> dict[str, str]:
        """The chat templates by name. As in transformers, files win over the configuration."""
        paths = {path.stem: path for path in self.folder.glob("additional_chat_templates/*.jinja")}
        if (default := self.folder / "chat_template.jinja").is_file():
            paths["default"] = default
        if paths:
            return {name: read_text(path) for name, path in paths.items()}
        found: Any = self.tokenizer.get("chat_template")
        found = found or self._json("chat_template.json").get("chat_template") or {}
        if isinstance(found, list):
            return {entry["name"]: entry["template"] for entry in found}
        return {"default": found} if isinstance(found, str) else dict(found)

    def _json(self, name: str) -> Json:
        if not (path := self.folder / name).is_file():
            return self._converted.get(name, {})
        try:
            # Not msgspec: these files hold numbers such as Infinity and 10**30.
            value = json.loads(read_text(path))
        except ValueError as error:
            raise ConfigError(f"{name} of {self.source} is not JSON: {error}") from None
        if not isinstance(value, dict):
            raise ConfigError(f"{name} of {self.source} is not a JSON object")
        return value


def _download(repo: str) -> Path:
    # Imported late: it costs start-up time and memory that a folder does not need.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(repo, allow_patterns=_WANTED))
    except Exception as error:  # its HTTP client's errors come through as they are
        reason = str(error).strip().partition("\n")[0]
    try:
        return Path(snapshot_download(repo, allow_patterns=_WANTED, local_files_only=True))
    except (OSError, ValueError):
        raise ConfigError(
            f"{repo!r} is not a folder here, and the hub did not give it ({reason}); "
            "set `tokenizer` to a hub id or a folder, and HF_TOKEN for a gated model"
        ) from None
