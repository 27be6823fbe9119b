"""What a request lets the proxy do to a long conversation, and what a summary leaves of one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from proxy.core.items import Item, Text

SUMMARY_LEAD = (
    "The conversation so far was replaced by these notes, to make room. Carry on from where they "
    "end, and do not repeat work that they say is done.\n\n"
)


@dataclass(frozen=True, slots=True)
class ClearResults:
    """When the prompt holds more than `trigger`, old tool results give way to a note."""

    trigger: int
    unit: Literal["tokens", "calls"]
    keep: int
    """The number of latest calls that stay whole."""
    at_least: int = 0
    """Tokens. Clearing fewer is not worth the engine's cache."""
    spared: frozenset[str] = frozenset()
    """The tools whose calls stay whole."""
    arguments: bool | frozenset[str] = False
    """Whether the calls' arguments go too, or of which tools."""


@dataclass(frozen=True, slots=True)
class Compact:
    """The model writes a summary, which takes the conversation's place."""

    trigger: int | None = None
    """In tokens of the prompt. None asks for a summary now, and for nothing else."""
    pause: bool = False
    """The reply ends with the summary."""
    instructions: str | None = None
    """What the summary should hold, in place of the proxy's own list."""
    more: str | None = None
    """The same, in addition to that list."""


@dataclass(frozen=True, slots=True)
class Edits:
    """They are applied in this order, before each round."""

    thoughts: int | None = None
    """The number of latest turns that keep their thoughts."""
    results: tuple[ClearResults, ...] = ()
    compact: Compact | None = None
    truncate: bool = False
    """The oldest turns are left out of a prompt that does not fit."""


def is_instruction(item: Item) -> bool:
    """No edit touches these."""
    return isinstance(item, Text) and item.role in ("system", "developer")


def summarized(items: Iterable[Item], summary: str) -> list[Item]:
    """The conversation that goes on from a summary of `items`. The request that made the summary
    and those that bring it back must agree on this, or the prompt would not grow."""
    return [*filter(is_instruction, items), Text("user", SUMMARY_LEAD + summary)]
