"""Has the model write a summary of a conversation, however long that is.

The model is asked at the end of the conversation itself, with the same tools, so the engine has
the prompt in its cache. What does not fit there is read as a transcript, a piece at a time, beside
the notes so far. So is all of it if the model calls a tool or says nothing, or if an upstream
refuses the question in that place.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from proxy.core.edits import SUMMARY_LEAD, Compact, is_instruction
from proxy.core.errors import ContextOverflow, InvalidRequest
from proxy.core.events import CallStart, Finish, TextDelta, Usage
from proxy.core.items import Call, Item, Result, Text, Thought, is_assistants
from proxy.core.request import Request, Round, Sampling, Thinking, ToolChoice
from proxy.core.stream import Next, Stream
from proxy.edits.scale import Room, Weights, is_users, steps

_ASK = (
    "Pause the work here. The conversation is about to be taken out of your context, and the notes "
    "that you write now are all that you will have of it. {contents}\n\n"
    "Reply with the notes alone, in at most {words} words. Call no tool."
)
_CONTENTS = """Write down:
- what the user wants, with every requirement and preference that they have stated;
- what has been done and found, with the exact names, paths, numbers and errors that still matter;
- what was tried and failed;
- what is left to do, starting with the very next step.
Carry over whatever still matters from earlier notes."""
_NOTES = "Your notes on the conversation so far:\n\n{}\n\n"
_PIECE = "A transcript of the conversation's next part:\n\n<transcript>\n{}\n</transcript>\n\n"
_QUOTE = "\n\nThe user's latest message, which you are working on:\n\n"
_GAP = "\n[...]\n"
_MOST_PIECES = 32
_MOST_REFUSALS = 8
_LONGEST_PIECE = 100_000
"""In tokens."""


class Summarizer:
    """Writes one summary. `open` starts it, and `write` brings it to its end."""

    def __init__(
        self, request: Request, edit: Compact, room: Room, weights: Weights, call_next: Next
    ) -> None:
        self._items = request.items
        self._room, self._weights, self._call_next = room, weights, call_next
        self._quoted = min(edit.trigger or room.context, room.crowded, 32_000) // 4
        contents = "\n".join(filter(None, (edit.instructions or _CONTENTS, edit.more)))
        words = max(min(room.reply, (edit.trigger or room.context) // 4) // 3, 50)
        self._ask = _ASK.format(contents=contents, words=words)
        self._request = _for_summary(request, room)
        self._stream: Stream | None = None
        self._done = 0
        """The number of items that the first stream covers."""
        self._asked = 0
        self.usage = Usage()
        self.warnings: list[str] = []

    async def open(self) -> None:
        """Ask after as much of the conversation as fits."""
        with suppress(InvalidRequest):
            for end in self._ends():
                with suppress(ContextOverflow):
                    items = (*_answered(self._items[:end]), Text("user", self._ask))
                    await self._start(replace(self._request, items=items))
                    self._done = end
                    return

    async def write(self) -> str | None:
        """None if the model would not write one."""
        notes = await self._read() if self._stream else None
        if notes is None or self._done < len(self._items):
            rest = self._items[self._done if notes else 0 :]
            notes = await self._in_pieces(notes, "\n\n".join(_transcript(rest)))
        return notes and notes + self._quote()

    async def aclose(self) -> None:
        if self._stream:
            await self._stream.aclose()

    def _ends(self) -> Iterator[int]:
        """The whole, and then ever shorter beginnings."""
        size, sizes = self._weights.total(()), []
        for start, end in steps(self._items):
            size += sum(map(self._weights, self._items[start:end]))
            sizes.append((end, size))
        most, tried = 2 * self._room.context, 0
        for end, size in reversed(sizes):
            if size <= most and tried < _MOST_REFUSALS:
                yield end
                most, tried = min(size * 7 // 8, self._room.full), tried + 1

    async def _in_pieces(self, notes: str | None, text: str) -> str | None:
        plain = replace(
            self._request,
            tools=(),
            tool_choice=ToolChoice(),
            thinking=Thinking(enabled=False),
            round=Round(reserve=self._room.reply),
        )
        # Characters. Where a token has fewer than three, the refusal says so.
        size = 3 * min(self._room.context // 2, _LONGEST_PIECE)
        pieces = refusals = 0
        while text:
            if len(text) > (most := size * (_MOST_PIECES - pieces)):
                text = _clipped(text, most)
                self.warnings.append("the conversation is too long to be summarized whole")
            question = (_NOTES.format(notes) if notes else "") + _PIECE.format(text[:size])
            try:
                await self._start(replace(plain, items=(Text("user", question + self._ask),)))
            except ContextOverflow:
                size, refusals = min(size, len(text)) * 3 // 5, refusals + 1
                if refusals > _MOST_REFUSALS or size < 10 * len(_GAP):
                    raise
                continue
            if (notes := await self._read()) is None:
                return None
            text, pieces = text[size:], pieces + 1
        return notes

    async def _start(self, request: Request) -> None:
        self._asked += 1
        self._stream = await self._call_next(replace(request, id=f"{request.id}-s{self._asked}"))

    async def _read(self) -> str | None:
        assert self._stream
        parts, usable = [], True
        async with self._stream as stream:
            async for events in stream:
                parts += [event.text for event in events if type(event) is TextDelta]
                usable &= not any(type(event) is CallStart for event in events)
                if type(finish := events[-1]) is Finish:
                    self.usage += finish.usage
                    usable &= self._ended_well(finish)
        return ("".join(parts).strip() or None) if usable else None

    def _ended_well(self, finish: Finish) -> bool:
        """A summary that was cut off will do if it had its share of the context."""
        if finish.reason == "length" and finish.usage.completion >= self._room.reply:
            self.warnings.append("the summary was cut off at its limit")
            return True
        return finish.reason == "stop"

    def _quote(self) -> str:
        """A question that is still open is too important to be left to the model's paraphrase."""
        if isinstance(last := self._items[-1], Text) and last.role == "assistant":
            return ""
        asked = (x.text for x in reversed(self._items) if isinstance(x, Text) and is_users(x))
        if (text := next(asked, "")).startswith(SUMMARY_LEAD):
            text = text.partition(_QUOTE)[2]
        return text and _QUOTE + _clipped(text, self._quoted)


def _for_summary(request: Request, room: Room) -> Request:
    """Without what the client asked of its answer, but with all that shapes the prompt's head."""
    asked, choice = request.sampling, request.tool_choice
    return replace(
        request,
        tool_choice=ToolChoice(
            "none" if choice.mode == "none" else "auto",
            choice.names if request.round.narrow else None,
            barred=choice.barred,
        ),
        constraint=None,
        sampling=Sampling(
            max_tokens=2 * room.reply,
            temperature=asked.temperature,
            top_p=asked.top_p,
            top_k=asked.top_k,
            seed=asked.seed,
            clamp=True,
        ),
        thinking=replace(request.thinking, separate=True, budget=room.reply // 2),
        round=replace(request.round, reserve=room.reply, aside=True),
        prefill=False,
        tally=False,
        token_ids=False,
    )


def _answered(items: Sequence[Item]) -> list[Item]:
    """Upstreams refuse a message that follows a call without a result."""
    waiting: dict[str, Item] = {}
    for item in items:
        if isinstance(item, Call):
            waiting[item.id] = Result(item.id, "[There is no result yet.]")
        elif isinstance(item, Result):
            waiting.pop(item.call_id, None)
        elif not is_assistants(item):
            waiting.clear()
    return [*items, *waiting.values()]


def _transcript(items: Sequence[Item]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Call):
            yield f"The assistant calls {item.name}: {item.arguments}"
        elif not (isinstance(item, Thought) or is_instruction(item)):
            who = f"The {item.role}" if isinstance(item, Text) else "The tool"
            failed = " fails" if isinstance(item, Result) and item.is_error else ""
            yield f"{who}{failed}: {item.text}" + " [An attachment.]" * len(item.media)


def _clipped(text: str, most: int) -> str:
    """Without its middle, if it is too long."""
    if len(text) <= most:
        return text
    half = max(most - len(_GAP), 2) // 2
    return text[:half] + _GAP + text[-half:]
