"""What a middleware is given beside its settings. The built-in five get no more than this."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from proxy.core.request import GrammarKind
from proxy.core.stream import NextTool, ToolResult, ToolRun

if TYPE_CHECKING:  # `import proxy` stays quick.
    from structlog.typing import FilteringBoundLogger

    from proxy.config.models import ModelSettings
    from proxy.config.parts import Keep
    from proxy.config.settings import Settings
    from proxy.formats import Formats
    from proxy.store import Store


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What is known of a model. Until a worker is up, that is what its configuration says."""

    settings: ModelSettings
    formats: Formats
    chat: bool
    """Its workers are chat upstreams, so a request has no `prompt`. It takes a `grammar` only as a
    JSON schema for calls, where `grammars` has that kind."""
    context_length: int | None = None
    grammars: frozenset[GrammarKind] = frozenset()
    """The kinds of grammar that its workers take."""
    grammar_start: Literal["first_token", "after_reasoning"] | None = None
    """When its workers say that they begin to apply one."""
    grammar_dialect: Literal["current", "legacy"] = "current"
    """The structural tags that their engine is known to compile."""
    sampling: Mapping[str, object] = field(default_factory=dict, hash=False)
    """The values that a request gets for the sampling parameters that it leaves out."""
    sees: bool = False
    """It is known to take images."""


@dataclass(slots=True)
class Context:
    config: Settings
    """All of `proxy.toml`, with an attribute for each key. A reload replaces it."""
    store: Store
    log: FilteringBoundLogger
    models: Mapping[str, ModelFacts]
    """By name and by alias. It is filled after the middleware are built, and then kept current."""
    on_model: Callable[[Callable[[ModelFacts], object]], None]
    """Adds a callback that is told each model's facts at the start, and again when they change.
    If it raises `ConfigError`, the model is not served."""
    run_tool: Callable[[ToolRun, NextTool], Awaitable[ToolResult]]
    """Passes a run through the `tool` plugins, and then to the function that executes it."""
    keep: Keep
    """`keep(name, build, inputs, close)` gives what `build()` made before a reload, if `inputs`
    were equal then. Otherwise it builds anew, and the old one is closed once it is out of use."""
