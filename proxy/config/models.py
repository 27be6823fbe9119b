"""`[[models]]`: a model and the workers that serve it."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from proxy.config.base import LocalFile, Table, resolve
from proxy.config.connection import ConnectionSettings, WorkerUrl
from proxy.config.files import note
from proxy.config.images import ImageSettings
from proxy.config.pool import PoolSettings

UNNAMED = "default"
"""A model of this name also answers to the name that its workers report."""


class SamplingDefaults(Table):
    """They take the place of the model's own defaults; a request overrides both."""

    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: PositiveInt | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    max_tokens: PositiveInt | None = None


class ThinkingSettings(Table):
    """Limits on a thought, in tokens. A request's own budget comes first, then its effort's."""

    budget: NonNegativeInt | None = None
    efforts: dict[Literal["minimal", "low", "medium", "high", "xhigh", "max"], NonNegativeInt] = {}
    answer_tokens: PositiveInt | None = None
    """A thought is closed while so many tokens are still left for the answer, up to half of all."""
    closing: str = "\n\nThat is enough thinking. I will answer now.\n"
    """Ends a thought that is over its budget."""


class ModelSettings(Table):
    name: str = Field(min_length=1)
    aliases: tuple[str, ...] = ()
    workers: tuple[WorkerUrl, ...] = Field(min_length=1)
    protocol: str = "auto"
    dialect: Literal["auto", "openai", "ollama", "lmstudio", "llamacpp", "vllm", "sglang"] = "auto"
    """Which kind of server a chat upstream is. `auto` asks it."""
    served_name: str | None = None
    """The model's name at the workers. Left out: ask them."""
    serve_adapters: bool = True
    """The workers' LoRA adapters are served too, each under its own name."""
    tokenizer: str | None = None
    """A hub id, a folder or a GGUF file. Left out: ask the workers."""
    chat_template: LocalFile | None = None
    chat_template_kwargs: dict[str, Any] = {}
    show_response_schema: bool = True
    """A response schema that has descriptions is added to the end of the prompt."""
    tool_format: str = "auto"
    reasoning_format: str = "auto"
    grammar_backend: Literal["xgrammar", "guidance", "outlines"] = "xgrammar"
    grammar_dialect: Literal["auto", "current", "legacy"] = "auto"
    """`legacy` is for workers with xgrammar before 0.2.1. `auto` goes by their protocol."""
    grammar_start: Literal["auto", "first_token", "after_reasoning"] = "auto"
    """When the workers begin to apply a grammar. `auto` asks them."""
    context_length: PositiveInt | None = None
    token_cache_mb: int = Field(64, ge=0)
    reply_cache_mb: int = Field(64, ge=0)
    keep_thoughts: bool = False
    sampling: SamplingDefaults = SamplingDefaults()
    thinking: ThinkingSettings = ThinkingSettings()
    images: ImageSettings = ImageSettings()
    connection: ConnectionSettings = ConnectionSettings()
    pool: PoolSettings = PoolSettings()

    @property
    def patterns(self) -> list[str]:
        """The aliases that stand for many names."""
        return [alias for alias in self.aliases if "*" in alias]

    @property
    def open_ended(self) -> bool:
        """It names no model of its workers, so every model that they offer is served."""
        return self.name == UNNAMED and self.served_name is None

    @field_validator("tokenizer")
    @classmethod
    def _folder_or_hub_id(cls, value: str | None) -> str | None:
        if value is None:
            return None
        note(folder := resolve(Path(value)))
        if folder.is_dir() or (folder.suffix.lower() == ".gguf" and folder.is_file()):
            return str(folder)
        if value.startswith(("/", ".", "~")) or folder.exists():
            raise ValueError(f"there is no folder at {folder}, nor a GGUF file")
        return value
