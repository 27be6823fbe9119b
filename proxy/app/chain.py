"""The path of a request: one table holds the order of the stages, and where plugins go.

Configuration decides what is in a chain, here and nowhere else. No stage asks if it is enabled.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeAlias, TypeVar, get_args

from proxy.app import length, plumbing
from proxy.app.attachments import Attachments
from proxy.app.fan_out import fan_out
from proxy.app.tally import tally
from proxy.app.token_ids import token_ids
from proxy.backends import Backend
from proxy.core.request import Purpose, Request
from proxy.core.stream import Middleware, Next, Stream
from proxy.middleware.constraints import Constraints
from proxy.middleware.mcp.loop import McpLoop
from proxy.middleware.reasoning import Reasoning
from proxy.middleware.tool_calls import ToolCalls
from proxy.middleware.tool_choice import filter_tool_choice
from proxy.telemetry.rounds import trace_rounds
from proxy.telemetry.stages import Meter, timed

T = TypeVar("T")
Link: TypeAlias = tuple[str | None, Middleware]
"""A middleware and the name that it is timed under. Plumbing has none, and is not timed."""


@dataclass(frozen=True, slots=True)
class Stage:
    name: str | None = None
    position: bool = False
    """A plugin can stand before it, by naming it in `before`."""
    builtin: object = None
    """It is loaded as a plugin is, if `[middleware.NAME]` is enabled."""
    off: Middleware | None = None
    """What stands in for it otherwise."""
    make: Callable[[Backend], Middleware | None] | None = None
    """For a stage that has no toggle: makes it for one model."""
    completions: bool = True
    """False leaves it out for a completion, whose output is not parsed."""
    purposes: tuple[Purpose, ...] = get_args(Purpose)
    edits: bool = False
    """Only a request that has `edits` passes it."""
    plain: bool = True
    """False says that it has nothing to do for a request that sets only `_PLAIN_FIELDS`."""


def _ceiling(backend: Backend) -> length.Ceiling:
    return length.Ceiling(backend.facts.context_length)


def _recorder(backend: Backend) -> Middleware | None:
    remembers = not backend.facts.chat and backend.facts.settings.reply_cache_mb
    return plumbing.record_reply if remembers else None


def _summaries(_: Backend) -> Middleware:
    from proxy.edits import with_summaries

    return with_summaries


ROUTING = Stage("routing", True)
"""The gateway finds the model here, so all that follows is built once for each model."""
CALLERS = Stage("callers", purposes=("generate",))
"""Charges each round to its caller, if the configuration names any."""
EDITS = Stage("edits", edits=True)
"""Clears, summarizes or truncates the conversation before each round."""
STAGES = (
    Stage(make=lambda _: fan_out, purposes=("generate",), plain=False),
    Stage(make=lambda backend: Meter(backend.facts.settings.name).run, purposes=("generate",)),
    Stage(make=_summaries, purposes=("generate",), edits=True),
    Stage("mcp", True, McpLoop, plumbing.without_mcp, completions=False, plain=False),
    # From here on, once for each round.
    EDITS,
    Stage(make=lambda backend: Meter(backend.facts.settings.name).round, purposes=("generate",)),
    CALLERS,
    Stage(make=lambda backend: trace_rounds(backend.protocol), purposes=("generate",)),
    Stage(make=lambda _: plumbing.check_tool_choice, completions=False, plain=False),
    Stage("tool_choice", True, filter_tool_choice, completions=False, plain=False),
    Stage("prompt", True),
    Stage(make=Attachments, completions=False),
    Stage("prompt", make=lambda backend: backend.prompt),
    Stage(
        "constraints",
        True,
        Constraints,
        plumbing.without_constraints,
        purposes=("generate", "explain"),
        plain=False,
    ),
    # Below, only `max_tokens` and events are edited. A plugin here gets no raw spans.
    Stage("workers", True),
    Stage(make=lambda _: tally, purposes=("generate",), plain=False),
    Stage(make=lambda _: token_ids, purposes=("generate",), plain=False),
    Stage(make=lambda _: length.prompt_only, purposes=("generate",)),
    Stage(make=_ceiling, completions=False, purposes=("generate",)),
    Stage(make=_recorder, completions=False, purposes=("generate",)),
    Stage("tool_calls", False, ToolCalls, plumbing.Verbatim("call"), completions=False),
    Stage("reasoning", False, Reasoning, plumbing.without_reasoning, completions=False),
)
TOOL = Stage("tool", True)
"""Beside the path: the MCP loop sends each call through the plugins here."""
POSITIONS = [str(stage.name) for stage in (ROUTING, *STAGES, TOOL) if stage.position]
_PLAIN_FIELDS = "id model items sampling thinking template_args caller extra harmless serving"
_others = attrgetter(*(x.name for x in fields(Request) if x.name not in _PLAIN_FIELDS.split()))
_UNSET = _others(Request("", ""))


@dataclass(frozen=True, slots=True)
class Loaded:
    """The middleware that all models share, by the names of their stages."""

    builtins: Mapping[str | None, Middleware]
    plugins: Mapping[str | None, Sequence[Link]]
    may_skip: bool = False
    """A plain request stays so on its way, and no trace lists its stages."""

    def routing(self, found: Next) -> Next:
        return _join(self.plugins.get(ROUTING.name, ()), found)

    def chain(self, backend: Backend, bottom: Next) -> Next:
        """One model's chain. `bottom` is its backend, or what stands in for the workers."""
        # The last stage never passes the request on, so its time lasts until the first answer.
        last = timed("workers", lambda request, _: bottom(request), bottom)
        usual = [stage for stage in STAGES if not stage.edits]
        links = partial(self._links, backend)
        chains = {
            (purpose, raw): _join(links(purpose, raw, usual), last)
            for purpose in get_args(Purpose)
            for raw in (False, True)
        }
        edited = cache(partial(self._edited, backend, last))

        def whole(request: Request) -> Awaitable[Stream]:
            if request.edits is None:
                return chains[request.purpose, request.raw is not None](request)
            return edited()[request.purpose](request)

        if not self.may_skip:
            return whole
        short = _join(links("generate", False, [stage for stage in usual if stage.plain]), last)
        return lambda request: (short if _others(request) == _UNSET else whole)(request)

    def _edited(self, backend: Backend, last: Next) -> dict[Purpose, Next]:
        """The chains for requests that have `edits`, which are built when the first one comes."""
        from proxy.edits import Editor

        below = STAGES[STAGES.index(EDITS) + 1 :]
        editor = Editor(backend, _join(self._links(backend, "count", False, below), last))
        loaded = Loaded({**self.builtins, EDITS.name: editor}, self.plugins)
        return {
            purpose: _join(loaded._links(backend, purpose, False, STAGES), last)
            for purpose in get_args(Purpose)
        }

    def _links(
        self, backend: Backend, purpose: Purpose, completion: bool, stages: Sequence[Stage]
    ) -> list[Link]:
        links: list[Link] = []
        for stage in stages:
            links += self.plugins.get(stage.name, ()) if stage.position else ()
            if purpose not in stage.purposes or (completion and not stage.completions):
                continue
            if own := stage.make(backend) if stage.make else self.builtins.get(stage.name):
                links.append((stage.name, own))
            elif stage.off:
                links.append((None, stage.off))
        return links


def _join(links: Sequence[Link], call: Next) -> Next:
    for name, middleware in reversed(links):
        call = timed(name, middleware, call) if name else link(middleware, call)
    return call


def link(middleware: Callable[[Any, Any], T], call_next: object) -> Callable[[Any], T]:
    return lambda request: middleware(request, call_next)
