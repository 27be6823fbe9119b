"""A conversation is an ordered sequence of items, whichever API it arrived on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Literal, TypeAlias

Role: TypeAlias = Literal["system", "developer", "user", "assistant"]


@dataclass(frozen=True, slots=True)
class Media:
    """An attachment, such as an image."""

    at: int
    """Its place in the text that it accompanies, in characters."""
    part: dict[str, object]
    """The attachment as a Chat Completions content part."""
    path: str = field(default="", compare=False)
    """Its place in the client's body, if an error should name that."""
    fault: str | None = None
    """Why no model can take it. `part` then has only its type."""

    def __hash__(self) -> int:
        return hash((self.at, _digest(self.part)))


def _digest(value: object) -> int:
    """A string keeps its hash, so an image is read once however often this is asked."""
    if isinstance(value, dict):
        return hash(tuple((key, _digest(member)) for key, member in value.items()))
    return hash(value if isinstance(value, str) else repr(value))


@dataclass(frozen=True, slots=True)
class Text:
    role: Role
    text: str
    media: tuple[Media, ...] = ()
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Thought:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    id: str
    name: str
    arguments: str
    """JSON text as it was written, so possibly broken."""


@dataclass(frozen=True, slots=True)
class Result:
    call_id: str
    text: str
    is_error: bool = False
    media: tuple[Media, ...] = ()


Item: TypeAlias = Text | Thought | Call | Result


@dataclass(slots=True)
class Turn:
    """What the assistant wrote between two inputs."""

    thought: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()


def is_assistants(item: object) -> bool:
    return item.role == "assistant" if isinstance(item, Text) else isinstance(item, (Call, Thought))


def has_media(items: Iterable[Item]) -> bool:
    return any(map(getattr, items, repeat("media"), repeat(None)))


def turns(items: Iterable[Item]) -> Iterator[Text | Result | Turn]:
    """Group the assistant's items into the messages that templates and chat upstreams take.

    Text that follows text, or a thought that follows text, opens a new turn, unless calls are
    still waiting for their results.
    """
    turn: Turn | None = None
    for item in items:
        if isinstance(item, Result) or (isinstance(item, Text) and item.role != "assistant"):
            if turn is not None:
                yield turn
                turn = None
            yield item
            continue
        if turn is not None and turn.text and not turn.calls and not isinstance(item, Call):
            yield turn
            turn = None
        turn = turn or Turn()
        if isinstance(item, Call):
            turn.calls += (item,)
        elif isinstance(item, Thought):
            turn.thought += item.text
        else:
            turn.text += item.text
    if turn is not None:
        yield turn
