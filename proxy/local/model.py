"""A Hugging Face model in memory: its facts, its files and its forward pass.

Only one thread at a time may use the forward pass and the kept attention cache.
"""

import io
import sys
import zipfile
from importlib.resources import files
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import xgrammar
from jinja2 import TemplateError
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicLayer

from proxy.core.errors import ConfigError


class LocalModel:
    def __init__(self, name: str, dtype: str) -> None:
        self.name = name
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self._network = AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, trust_remote_code=False
            )
        except Exception as error:  # The hub, transformers and safetensors share no base class.
            raise ConfigError(f"cannot load the model {name}: {error}") from None
        _ensure_tool_template(self.tokenizer)

        config = self._network.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.context_length: int = getattr(config, "max_position_embeddings", 4096)
        eos = self._network.generation_config.eos_token_id
        eos_ids = {*(eos if isinstance(eos, list) else [eos]), self.tokenizer.eos_token_id}
        self.eos_ids: list[int] = sorted(eos_ids - {None})
        vocabulary = xgrammar.TokenizerInfo.from_huggingface(
            self.tokenizer, vocab_size=self.vocab_size, stop_token_ids=self.eos_ids
        )
        self.compiler = xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=2**28)
        # Earlier releases of transformers 5 have only the longer name.
        renamed = "cache" in signature(self._network.forward).parameters
        self._cache_name = "cache" if renamed else "past_key_values"
        self._kept: tuple[list[int], Any] = ([], None)

    def archive(self) -> bytes:
        """What the proxy needs in order to render and tokenize, as a ZIP file."""
        buffer = io.BytesIO()
        with TemporaryDirectory() as folder, zipfile.ZipFile(buffer, "w") as archive:
            for part in (self.tokenizer, self._network.config, self._network.generation_config):
                part.save_pretrained(folder)
            for path in sorted(Path(folder).rglob("*.*")):
                archive.write(path, path.relative_to(folder))
        return buffer.getvalue()

    def forward(self, ids: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
        """Read `ids` on top of `cache`. Return the next token's logits and the longer cache."""
        state = {self._cache_name: cache}
        with torch.no_grad():
            output = self._network(torch.tensor([ids]), use_cache=True, logits_to_keep=1, **state)
        return output.logits[0, -1].float(), output[self._cache_name]

    def keep(self, ids: list[int], cache: Any) -> None:
        """Keep the last run's cache, which the next round of its conversation extends."""
        # Sliding windows and recurrent states cannot be cut back to a prefix.
        if all(type(layer) is DynamicLayer for layer in getattr(cache, "layers", [None])):
            self._kept = (ids, cache)

    def resume(self, prompt: list[int]) -> tuple[int, Any]:
        """Hand over the kept cache, cut to what it shares with `prompt`, and that length."""
        ids, cache = self._kept
        # The last token is always read, since its logits are needed.
        limit = min(len(ids), len(prompt) - 1)
        shared = next((at for at in range(limit) if ids[at] != prompt[at]), limit)
        if not shared:
            return 0, None
        self._kept = ([], None)
        if shared < len(ids):
            cache.crop(shared - len(ids))
        return shared, cache


def _ensure_tool_template(tokenizer: Any) -> None:
    """Give a ChatML model our template, if its own does not show it any tools."""
    tool = {"name": "probe_tool", "description": "A probe.", "parameters": {"properties": {}}}
    try:
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hello"}],
            tools=[{"type": "function", "function": tool}],
            tokenize=False,
        )
    except (ValueError, TemplateError):
        prompt = ""
    if "probe_tool" in prompt:
        return
    if "<|im_start|>" in tokenizer.get_vocab():
        tokenizer.chat_template = files("proxy.local").joinpath("tools.jinja").read_text("utf-8")
    else:
        print("warning: this model has no chat template that handles tools", file=sys.stderr)
