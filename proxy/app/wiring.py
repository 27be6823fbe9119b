"""The chain for one model. Configuration decides what is in it, here and nowhere else."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from proxy.app.chain import Link
from proxy.app.plugins import Plugin
from proxy.config.models import ModelSettings
from proxy.config.settings import Settings
from proxy.core.events import Event
from proxy.core.stream import Middleware, Stream
from proxy.formats import Formats
from proxy.middleware import plumbing
from proxy.middleware.constraints import Constraints
from proxy.middleware.reasoning import split_reasoning
from proxy.middleware.tool_calls import extract_tool_calls
from proxy.middleware.tool_choice import filter_tool_choice
from proxy.model import Model
from proxy.prompt import PromptStage
from proxy.telemetry import tracing
from proxy.telemetry.rounds import RoundTracer
from proxy.telemetry.stages import Meter
from proxy.workers.adapter import WorkerInfo


@dataclass(frozen=True, slots=True)
class Shared:
    """What the chains of all models have in common."""

    settings: Settings
    plugins: Sequence[Plugin]
    mcp: Middleware | None


class Wiring:
    def __init__(
        self,
        shared: Shared,
        settings: ModelSettings,
        info: WorkerInfo,
        model: Model | None,
        formats: Formats | None,
    ) -> None:
        """`model` is None for a chat upstream, which renders its own prompts."""
        on = shared.settings.middleware
        self._constraints = None
        if on.constraints.enabled:
            self._constraints = Constraints(
                on.constraints,
                settings,
                formats,
                info,
                reasoning=on.reasoning.enabled,
                tool_calls=on.tool_calls.enabled,
            )
        meter, tracer = Meter(settings.name), tracing.setup.tracer

        def stage(
            name: str, middleware: Middleware | None, off: Middleware | None = None
        ) -> list[Link]:
            before: list[Link] = [
                (p.name, p.middleware) for p in shared.plugins if p.before == name
            ]
            if middleware is not None:
                return [*before, (name, middleware)]
            return [*before, (None, off)] if off else before

        observers: list[Link] = [(None, meter.round)]
        if tracer:
            observers.append((None, RoundTracer(tracer, info.protocol)))
        prompting = [
            *stage("prompt", PromptStage(model, settings, info.context_length) if model else None),
            *stage("constraints", self._constraints, plumbing.without_constraints),
        ]
        tool_calls = extract_tool_calls if on.tool_calls.enabled else None
        reasoning = split_reasoning if on.reasoning.enabled else None
        self.round: list[Link] = [
            (None, plumbing.check_tool_choice),
            *stage("tool_choice", filter_tool_choice if on.tool_choice.enabled else None),
            *prompting,
            *stage("workers", None),
            *stage("tool_calls", tool_calls, plumbing.without_tool_calls),
            *stage("reasoning", reasoning, plumbing.without_reasoning),
        ]
        """The links below the MCP loop."""
        self.loop = stage("mcp", shared.mcp, plumbing.without_mcp)
        self.chat = [(None, meter.run), *self.loop, *observers, *self.round]
        self.raw = [
            (None, meter.run),
            *stage("mcp", None),
            *observers,
            *stage("tool_choice", None),
            *prompting,
            *stage("workers", None),
        ]
        """The links for a completion, whose output is not parsed."""

    async def aclose(self) -> None:
        if self._constraints:
            await self._constraints.aclose()


def replay(*batches: list[Event]) -> Stream:
    """A stream of known events, for running a chain without a worker."""

    async def source() -> AsyncIterator[list[Event]]:
        for events in filter(None, batches):
            yield events

    return Stream(source())
