"""Whether a worker's ids mean what the proxy's do. If they do not, its replies are garbage.

The best evidence is the worker's own reading of a sample of ids, which does not depend on how it
splits text. Next come its tokenizer's files, and last its size and end-of-turn ids. Evidence that
is missing or late counts only against a worker that has come back naming another tokenizer.
"""

import asyncio
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from proxy.config.models import ModelSettings
from proxy.core.collector import COLLECTOR
from proxy.core.errors import ConfigError, ProxyError
from proxy.model import Model
from proxy.model.files import ModelFiles
from proxy.model.model import spell
from proxy.workers.adapter import Adapter, WorkerInfo

_SPARE = re.compile(r"\d\W*$|pad|unk|^.{0,2}$", re.IGNORECASE)
"""Reserved and padding tokens, which the releases of one model name differently."""
_SPACE = re.compile(r"[\s▁]")
_WORDS, _MAX_CONTROLS, _BEYOND = 32, 256, 4
_SMALL_VOCABULARY = 30_000
_DEFAULT_EOS = 2
"""What a config.json that was never filled in has."""


class Mismatch(ConfigError):
    def __init__(self, evidence: str) -> None:
        super().__init__(f"its vocabulary differs from the model's tokenizer: {evidence}")


class Identity:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self._model, self._settings = model, settings
        self._tokenizer = tokenizer = model.tokenizer
        controls = sorted(id for text, id in model.controls.items() if not _SPARE.search(text))
        controls = [id for id in controls if ";" not in tokenizer.added_ids[id]]
        size, added = tokenizer.vocab_size, tokenizer.added_ids
        step = max(size // _WORDS, 1)
        runs = (range(at, at + min(step, 100)) for at in range(0, size, step))
        words = [next(filter(self._is_word, run), None) for run in runs]
        self._sample = [*controls[:_MAX_CONTROLS], *filter(None, words)]
        self._sample += range(size, size + _BEYOND)
        # Special tokens may lie beyond the embeddings, as Gemma 3's image token does.
        plain = [id for id in controls if id not in tokenizer.special_ids]
        self._highest = max([next(id for id in reversed(range(size)) if id not in added), *plain])
        self._gap = tokenizer.encode(";")
        self._readings: dict[bytes, str] = {}
        self._loading = threading.Lock()

    async def verify(
        self, adapter: Adapter, info: WorkerInfo, before: WorkerInfo, thorough: bool
    ) -> None:
        """Raises `Mismatch`. Unless `thorough`, it only asks, which is cheap enough to repeat.
        `before` is what this worker said when it was last let in, if it ever was."""
        limit = self._settings.pool.health_timeout / 2
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                if await self._ask(adapter, info) or (thorough and await self._read(adapter, info)):
                    self._compare_sizes(info, guess=False)
                    return
        if thorough:
            self._compare_sizes(info, guess=True)
        if before.tokenizer and info.tokenizer not in (before.tokenizer, self._model.source, None):
            raise Mismatch(
                f"it came back with {info.tokenizer} in place of {before.tokenizer}, and nothing "
                "shows that they agree; restart the proxy if they do"
            )

    async def _ask(self, adapter: Adapter, info: WorkerInfo) -> bool:
        # Some tokenizers refuse the whole question over one id that they lack.
        for end in self._sample[-1] + 1, self._tokenizer.vocab_size, _SMALL_VOCABULARY:
            ids = [id for id in self._sample if id < min(end, info.vocab_size or end)]
            if reading := await adapter.spell(self._apart(ids)):
                self._compare(ids, reading)
                return True
        return False

    async def _read(self, adapter: Adapter, info: WorkerInfo) -> bool:
        with suppress(ProxyError, OSError), TemporaryDirectory(prefix="proxy-tokenizer-") as folder:
            if await adapter.fetch_tokenizer(Path(folder)):
                return await asyncio.to_thread(self._compare_files, folder)
        name = info.tokenizer
        # An operator who set `tokenizer` may not want the hub to be contacted.
        if name and (Path(name).is_absolute() or not self._settings.tokenizer):
            loaded = name == self._model.source and not Path(name).is_absolute()
            return loaded or await asyncio.to_thread(self._compare_files, name)
        return name == self._model.source

    def _compare_files(self, source: str) -> bool:
        """False if they cannot be read. Files that are the model's own are not even parsed."""
        try:
            files = ModelFiles(source)
            if (digest := files.digest) == self._model.digest:
                return True
            with self._loading:
                if not (reading := self._readings.get(digest)):
                    reading = spell(files, self._apart(self._sample))
                    self._readings = dict([*self._readings.items(), (digest, reading)][-8:])
        except (ConfigError, OSError):
            return False
        finally:
            COLLECTOR.release_memory()  # The worker's files too, which came in one piece.
        self._compare(self._sample, reading)
        return True

    def _compare(self, ids: Sequence[int], reading: str) -> None:
        *tokens, _ = _SPACE.sub("", reading).split(";")
        if len(tokens) != len(ids):
            raise Mismatch(f"it reads id {self._gap[-1]} as something other than ';'")
        for id, theirs in zip(ids, tokens, strict=True):
            ours = _SPACE.sub("", self._tokenizer.decode([id]))
            hidden = not theirs and id in self._tokenizer.special_ids
            if theirs != ours and not hidden and (ours or not _SPARE.search(theirs)):
                raise Mismatch(f"it reads id {id} as {theirs[:50]!r}, not {ours!r}")

    def _compare_sizes(self, info: WorkerInfo, guess: bool) -> None:
        theirs, ours = info.vocab_size, self._tokenizer.vocab_size
        # Embeddings are padded, by a few percent at most.
        if theirs and (theirs <= self._highest or (guess and theirs > ours * 1.1 + 1024)):
            raise Mismatch(f"it has {theirs} tokens, not {ours}")
        # A base model ends on another token than its chat model, but on a control token too.
        ends = {*info.eos_ids} - {_DEFAULT_EOS}
        if guess and ends and ends.isdisjoint([*self._tokenizer.added_ids, *self._model.eos_ids]):
            raise Mismatch(f"it ends a turn on id {min(ends)}, which is no control token here")

    def _is_word(self, id: int) -> bool:
        word = self._tokenizer.token_bytes(id).strip()
        return len(word) > 1 and word.isalpha() and id not in self._tokenizer.added_ids

    def _apart(self, ids: Sequence[int]) -> list[int]:
        return [each for id in ids for each in (id, *self._gap)]
