"""What an engine protocol must provide. An adapter speaks to one worker and knows no other.

Adapters raise `InvalidRequest` when the request is at fault, which is never retried and costs the
worker nothing, and `Overloaded`, `Unavailable`, `WorkerTimeout` or `WorkerFailed` otherwise.
"""

from collections.abc import Awaitable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from msgspec import Struct

from proxy.core.request import PLAIN, Grammar, GrammarKind, Json, Prompt, Sampling, Serving
from proxy.model.sample import Sample
from proxy.prompt.images import Speller


@dataclass(frozen=True, slots=True)
class Launch:
    """The flags of an engine that the proxy should follow, as far as the engine reports them."""

    template_name: str | None = None
    """A path on the worker's machine, or the name of a template that is built into the engine."""
    template: str | None = None
    """Its chat template's text."""
    template_args: Json = field(default_factory=dict)
    grammar_backend: str | None = None
    """By the names of the configuration where it is one of those, and else by the engine's."""


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """What a worker says of itself. None means that its protocol does not tell."""

    protocol: str
    model: str | None = None
    tokenizer: str | None = None
    """A hub id or a path on the worker's machine."""
    context_length: int | None = None
    vocab_size: int | None = None
    eos_ids: tuple[int, ...] = ()
    sampling: Mapping[str, float] = field(default_factory=dict)
    """The model's defaults, by the names in `Sampling`."""
    grammar_start: Literal["first_token", "after_reasoning"] | None = None
    grammars: frozenset[GrammarKind] = frozenset()
    """The kinds of grammar that the protocol can carry."""
    grammar_dialect: Literal["current", "legacy"] = field(default="current", kw_only=True)
    """`legacy` if the engine pins an xgrammar before 0.2.1."""
    unsupported: frozenset[str] = frozenset()
    """The fields of `Sampling` that the protocol cannot carry."""
    chat: bool = False
    """The worker takes messages, and renders and parses them itself."""
    dialect: str = "openai"
    """Which kind of chat upstream it is."""
    launch: Launch = field(default_factory=Launch)
    sample: Sample | None = None
    """How it tokenizes, for a worker whose files leave that open."""
    priorities: Literal["lower_first", "higher_first", "unknown"] | None = None
    """How it reads a request's priority. None if it has no field for one."""
    salts: bool | None = False
    """Whether a salt keeps its prefix caches apart."""
    blind: str | None = "the protocol of this model's workers carries no images"
    """Why it takes no image. None if it does, or may."""
    max_images: int | None = None


class Job(Struct):
    id: str
    """Unique to this attempt."""
    prompt: Prompt
    sampling: Sampling
    """With the model's defaults applied and `max_tokens` set. `stop` is the proxy's to match."""
    grammar: Grammar | None = None
    markers: Sequence[str] = ()
    """Special tokens that must show, for a protocol that returns text."""
    headers: Mapping[str, str] = {}
    """Trace context, to send as headers or metadata."""
    begun: tuple[Grammar, str] | None = None
    """A grammar, and the end of the prompt that was written under it. An engine that can be fed
    that text may go on under it. The output is checked either way."""
    serving: Serving = PLAIN
    speller: Speller | None = None
    """If the prompt has images: for a worker that then reads it as text. It is slow."""


@dataclass(slots=True)
class TokenLogprob:
    id: int
    logprob: float
    top: Sequence[tuple[int, float]] = ()


class Chunk(Struct):
    """New output. Counts are totals, and 0 until the worker reports them."""

    ids: Sequence[int] = ()
    text: str | None = None
    """Set only by a protocol whose ids are incomplete; it then takes the place of decoding."""
    logprobs: Sequence[TokenLogprob] = ()
    cached_tokens: int = 0
    completion_tokens: int = 0
    """Set only beside `text`; otherwise the proxy counts ids."""
    finish: Literal["stop", "length"] | None = None
    prompt_tokens: int = 0
    """With its images. Set only if it has some."""


class Backlog(Protocol):
    """A source that can tell whether output waits in it."""

    def caught_up(self) -> bool:
        """True only if it is known that none does."""

    def rest(self, seconds: float) -> Awaitable[None]:
        """Once caught up: let output gather for this long, or until it ends."""


class Chunks(Backlog, Protocol):
    """One generation under way."""

    async def read(self) -> Chunk:
        """Wait for more. The last chunk has `finish`; a stream that ends without one raises."""

    def cancel(self) -> None:
        """Free the worker at once. Harmless when repeated, or after the last chunk."""


class Adapter(Protocol):
    offered: Mapping[str, str] = {}
    """Set by a server that picks a model by name, if the settings are `open_ended`: each name that
    it takes, with the one that it lists. `check` keeps it current. With several models to choose
    from, `describe` names none."""
    loras: Collection[str] = ()
    """The model's LoRA adapters, which a job may name. `check` keeps them current."""

    @property
    def dropped(self) -> bool | None:
        """Whether the connection that last answered is gone. None if that cannot be known."""

    async def describe(self) -> WorkerInfo: ...

    async def check(self) -> None:
        """Raise unless the worker is healthy."""

    async def fetch_tokenizer(self, folder: Path) -> bool:
        """Write the worker's tokenizer files into `folder`. False if it does not offer them."""
        return False

    async def spell(self, ids: Sequence[int]) -> str | None:
        """The worker's text for `ids`. None if it does not tell."""
        return None

    async def generate(self, job: Job) -> Chunks:
        """Send the job. A refusal is raised here or by the first `read`."""

    async def aclose(self) -> None: ...
