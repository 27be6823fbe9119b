"""The stage that edits each round's conversation. It stands below the MCP loop, so it sees the
rounds that the client does not, and those that fill the context in the middle of a reply."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from itertools import takewhile

import structlog

from proxy.backends import Backend
from proxy.core.edits import SUMMARY_LEAD, Compact, Edits, is_instruction, summarized
from proxy.core.errors import ContextOverflow, InvalidRequest, WorkerFailed
from proxy.core.events import Clearance, Cleared, Compacted, Compacting, Event, Finish, Usage
from proxy.core.items import Item, is_assistants
from proxy.core.request import Request
from proxy.core.stream import Next, Stream, Transform, usage_of
from proxy.edits.clearing import CLEARED, clear_results, clear_thoughts
from proxy.edits.scale import Room, Scale, Weights, text_of
from proxy.edits.summary import Summarizer
from proxy.edits.truncation import truncate

log = structlog.get_logger(__name__)

_SMALLEST = 64
"""Tokens. A limit is not tightened below this."""


class Editor:
    def __init__(self, backend: Backend, count: Next) -> None:
        """`count` is the rest of the chain for requests that count tokens."""
        self._scale = Scale(backend)
        self._chat = backend.facts.chat
        self._count = count

    async def __call__(self, request: Request, call_next: Next) -> Stream:
        if (edits := request.edits) is None:
            return await call_next(request)
        weights = await self._scale.weigh(request, CLEARED)
        round = _Round(request, edits, self._scale.room, weights, call_next)
        if not (edit := edits.compact) or request.purpose != "generate":
            return await round.fit()
        draft = await round.draft(round.room.full, truncating=False)
        news = weights.total(filter(_is_news, draft.request.items)) - weights.total(())
        if edit.trigger is None:
            if all(map(is_instruction, request.items)):
                raise InvalidRequest("There is no conversation to compact.", param="items")
            return await round.compact(draft, edit)
        trigger = min(edit.trigger, round.room.crowded)
        # Where tools and instructions alone reach the trigger, every round would be compacted.
        if news > trigger // 4 and await self._exceeds(draft.request, trigger, weights):
            return await round.compact(draft, edit)
        try:
            return await round.send(draft)
        except ContextOverflow:
            if not news:
                raise
        return await round.compact(draft, edit)

    async def _exceeds(self, request: Request, trigger: int, weights: Weights) -> bool:
        # To count, a chat upstream has to read the prompt.
        if self._chat and replace(weights, thoughts=True).total(request.items) < trigger // 2:
            return False
        try:
            counted = await usage_of(await self._count(replace(request, purpose="count")))
        except ContextOverflow:
            return True
        return (counted.prompt or weights.total(request.items)) > trigger


@dataclass(slots=True)
class _Draft(Transform):
    """An edited request. As a transform, it tells the client what was cleared."""

    request: Request
    cleared: tuple[Clearance, ...]
    dropped: int = 0

    def feed(self, events: list[Event]) -> list[Event]:
        return events

    def finish(self) -> list[Event]:
        return [Cleared(self.cleared)] if self.cleared else []


@dataclass(slots=True)
class _Round:
    request: Request
    edits: Edits
    room: Room
    weights: Weights
    call_next: Next

    async def draft(self, most: int, truncating: bool = True) -> _Draft:
        return await asyncio.to_thread(self._draft, most, truncating)

    def _draft(self, most: int, truncating: bool) -> _Draft:
        edits, weights, items = self.edits, self.weights, [*self.request.items]
        cleared = [clear_thoughts(items, edits.thoughts, weights)] if edits.thoughts else []
        crowded = min(most, self.room.crowded)
        cleared += [clear_results(items, edit, crowded, weights) for edit in edits.results]
        kept = truncate(items, most, weights) if edits.truncate and truncating else items
        request = replace(self.request, items=tuple(kept))
        return _Draft(request, tuple(x for x in cleared if x.count), len(items) - len(kept))

    async def send(self, draft: _Draft, reserve: int = 0) -> Stream:
        request = draft.request
        round = replace(request.round, reserve=max(request.round.reserve, reserve))
        stream = await self.call_next(replace(request, round=round))
        if draft.dropped:
            stream.warnings.append("the oldest turns were left out, to fit the context")
        return stream.pipe(draft) if draft.cleared else stream

    async def fit(self) -> Stream:
        """Weights are not exact, so a refusal tightens the limit. It does so by fixed steps, and
        the next turn comes to the same cut."""
        most, whole = self.room.full, self.weights.total(self.request.items)
        draft = await self.draft(most)
        while True:
            try:
                return await self.send(draft, self.room.reply)
            except ContextOverflow:
                refused = draft.request.items
            while draft.request.items == refused:
                if most < _SMALLEST:  # Any room for a reply is better than none.
                    return await self.send(draft)
                if (most := most * 3 // 4) < whole:
                    draft = await self.draft(most)

    async def compact(self, draft: _Draft, edit: Compact) -> Stream:
        request = draft.request
        prefill = request.prefill and edit.trigger is not None
        begun = [*takewhile(is_assistants, reversed(request.items))][::-1] if prefill else []
        past = request.items[: len(request.items) - len(begun)]
        writer = Summarizer(
            replace(request, items=past), edit, self.room, self.weights, self.call_next
        )
        await writer.open()

        async def events() -> AsyncIterator[list[Event]]:
            yield [Compacting()]
            summary = await writer.write()
            log.info("compacted", model=request.model, items=len(past), written=bool(summary))
            if summary is None and edit.trigger is None:
                raise WorkerFailed("The model wrote no summary.", code="compaction_failed")
            if summary is None:
                writer.warnings.append("the model wrote no summary, so nothing was compacted")
            stream.warnings += dict.fromkeys(writer.warnings)
            items = None if summary is None else (*summarized(past, summary), *begun)
            last = items is not None and (edit.pause or edit.trigger is None)
            yield [Compacted(summary, items, writer.usage, request.round.index, last)]
            if last:
                yield [*draft.finish(), Finish("stop", Usage())]
                return
            shorter = items and _Draft(replace(request, items=items), draft.cleared)
            async with await (self.send(shorter) if shorter else self.fit()) as answer:
                stream.warnings += answer.warnings
                stream.caught_up = answer.caught_up
                async for batch in answer:
                    yield batch

        stream = Stream(events()).on_close(writer.aclose)
        return stream


def _is_news(item: Item) -> bool:
    """Whether a summary could take its place, and has not yet."""
    return not (is_instruction(item) or text_of(item).startswith(SUMMARY_LEAD))
