"""Ends a thought that has used up its tokens, as if the model had, and lets it go on to answer."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import structlog

from proxy import ModelFacts, Next, ProxyError, Request, Steering, Stream
from proxy.formats import ReasoningFormat
from proxy.grammar.rest import ends_inside

log = structlog.get_logger(__name__)

_MOST_CLOSINGS = 4
"""In one round. A model may begin another thought each time."""
_STRIDE = 16
"""Tokens between two looks for such a thought."""
_GRACE = 8
"""Tokens that a model gets to finish an end marker that it has begun."""


def within_budget(request: Request, model: ModelFacts, call_next: Next) -> Awaitable[Stream]:
    settings, asked = model.settings.thinking, request.thinking
    budget = asked.budget
    if budget is None:
        efforts: Mapping[Any, int] = settings.efforts
        budget = efforts.get(asked.effort, settings.budget)
    if (budget is None and settings.answer_tokens is None) or asked.enabled is False:
        return call_next(request)
    return _watched(request, model, budget, call_next)


async def _watched(
    request: Request, model: ModelFacts, budget: int | None, call_next: Next
) -> Stream:
    settings, asked = model.settings.thinking, request.thinking
    if model.chat:  # Only the upstream can do it, if it is told the budget.
        if settings.answer_tokens and (limit := request.sampling.max_tokens):
            last = _last(limit, settings.answer_tokens)
            budget = last if budget is None else min(budget, last)
        return await call_next(replace(request, thinking=replace(asked, budget=budget)))
    stream = await call_next(request)
    if (round := stream.steering) and (reasoning := model.formats.reasoning):
        closing = settings.closing + reasoning.close
        room = settings.answer_tokens and settings.answer_tokens + round.length(closing)
        most = round.limit if budget is None else budget
        last = _last(round.limit, room or 0)
        round.watch(0, _Watch(round, stream.warnings, reasoning, closing, most, last).look)
    return stream


def _last(limit: int, room: int) -> int:
    """The length of the output at which any thought must end."""
    return max(limit - room, limit // 2)


@dataclass(slots=True)
class _Watch:
    round: Steering
    warnings: list[str]
    reasoning: ReasoningFormat
    closing: str
    budget: int
    last: int
    closings: int = 0
    just_closed: bool = False
    waited: int = 0

    async def look(self) -> None:
        round = self.round
        left = min(self.budget - round.reasoning_tokens, self.last - round.tokens)
        due = left <= 0 and self._is_thinking()
        if due and self.waited < _GRACE and ends_inside(round.output(), self.reasoning.closers):
            self.waited += 1
            round.watch(round.tokens + 1, self.look)
            return
        self.just_closed = due
        if due:
            try:
                self.closings += 1
                if self.closings > _MOST_CLOSINGS:
                    raise ProxyError("the model keeps beginning new thoughts")
                await round.go_on("thinking_budget", append=self.closing)
            except ProxyError as error:
                log.warning("thinking budget not held", cause=error.code)
                self.warnings.append(f"the thinking budget was not held: {error.message}")
                return
        round.watch(round.tokens + max(left, _STRIDE if self.closings else 1), self.look)

    def _is_thinking(self) -> bool:
        """After a closing the scanner lags: it holds a drafted call, or a second thought, until
        it knows what that is."""
        round, reasoning = self.round, self.reasoning
        if round.thinking:
            return not self.closings or reasoning.state(round.output()) == "open"
        if not self.just_closed:
            return False
        since = round.output().rpartition(reasoning.closers[0])[2]
        return since.lstrip().startswith(reasoning.openers)
