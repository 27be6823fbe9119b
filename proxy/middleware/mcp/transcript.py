"""The conversation as it grows over the rounds, and the cutting of results that do not fit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import takewhile

from proxy import Call, Item, McpResult, Result, Text, Thought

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


def is_assistants(entry: Entry) -> bool:
    return isinstance(entry, Thought | Call) or (type(entry) is Text and entry.role == "assistant")


class Transcript:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        begun = takewhile(lambda x: is_assistants(x) or type(x) is Clipped, reversed(self.entries))
        self._start = len(self.entries) - len([*begun])

    def reply(self) -> list[Entry]:
        """All that follows the client's last input."""
        return self.entries[self._start :]

    def items(self) -> tuple[Item, ...]:
        return tuple(
            Result(entry.call_id, entry.text, entry.is_error)
            if isinstance(entry, Clipped)
            else entry
            for entry in self.entries
        )

    def add_turn(self, items: list[Item], prefilled: bool) -> None:
        """A prefill and its continuation are one item."""
        if prefilled and items and self.entries:
            start, rest = self.entries[-1], items[0]
            if isinstance(start, Text | Thought) and type(rest) is type(start):
                self.entries[-1] = replace(start, text=start.text + rest.text)
                items = items[1:]
        self.entries += items

    def cuttable(self) -> int:
        """The characters of the MCP results that can still be cut."""
        results = (each for each in self.entries if isinstance(each, Clipped))
        return sum(len(each.head) for each in results if not each.final)

    def shorten(self) -> None:
        """Take a third off the longest MCP results."""
        results = [each for each in self.entries if isinstance(each, Clipped)]
        limit = max(max(len(each.head) for each in results) * 2 // 3, _SHORTEST_CUT)
        for each in results:
            each.head = each.head[:limit]
