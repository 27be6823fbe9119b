"""The conversation as it grows over the rounds, and the cutting of results that do not fit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from proxy.core.events import McpResult
from proxy.core.items import Item, Result, Text, Thought

_SHORTEST_CUT = 200


@dataclass(slots=True)
class Clipped:
    """An MCP result, or as much of its start as the model is shown."""

    call_id: str
    head: str
    size: int
    """The length of the whole."""
    is_error: bool

    @property
    def text(self) -> str:
        if len(self.head) == self.size:
            return self.head
        return f"{self.head}\n[Result cut: the first {len(self.head)} of {self.size} characters.]"

    @property
    def final(self) -> bool:
        """Too short to be cut any further."""
        return len(self.head) <= _SHORTEST_CUT

    def event(self) -> McpResult:
        return McpResult(self.call_id, self.text, self.is_error)


Entry = Item | Clipped


class Transcript:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)

    def items(self) -> tuple[Item, ...]:
        return tuple(
            Result(entry.call_id, entry.text, entry.is_error)
            if isinstance(entry, Clipped)
            else entry
            for entry in self.entries
        )

    def add_reply(self, items: list[Item], prefilled: bool) -> None:
        """A prefill and its continuation are one item."""
        if prefilled and items and self.entries:
            start, rest = self.entries[-1], items[0]
            if isinstance(start, Text | Thought) and type(rest) is type(start):
                self.entries[-1] = replace(start, text=start.text + rest.text)
                items = items[1:]
        self.entries += items

    def can_shorten(self) -> bool:
        return any(isinstance(each, Clipped) and not each.final for each in self.entries)

    def shorten(self) -> list[Clipped]:
        """Take a third off the longest MCP results. Returns those that changed."""
        results = [each for each in self.entries if isinstance(each, Clipped) and not each.final]
        longest = max((len(result.head) for result in results), default=0)
        limit = max(longest * 2 // 3, _SHORTEST_CUT)
        cut = [result for result in results if len(result.head) > limit]
        for result in cut:
            result.head = result.head[:limit]
        return cut
