"""All that shapes a prompt besides its conversation, in digests, so that two can be compared."""

from collections.abc import Iterable, Iterator
from datetime import date
from operator import attrgetter
from random import getrandbits
from typing import Literal, Self, TypeAlias

import msgspec

from proxy.core.items import Item, Text
from proxy.core.request import Request

Miss: TypeAlias = Literal[
    "tools",
    "system",
    "arguments",
    "date",
    "schema",
    "edited_item",
    "dropped_thoughts",
    "template",
    "unknown_reply",
]
"""Why a prompt does not extend the conversation's last."""
_TEXT = attrgetter("text")


class Frame(msgspec.Struct, gc=False):
    tools: tuple[tuple[str, int], ...]
    """Those in the prompt's head, by name."""
    system: int
    arguments: int
    day: date | None
    schema: int
    """The one that is shown at the prompt's end."""

    @classmethod
    def of(cls, request: Request, dated: bool, shows_schema: bool) -> Self:
        """`dated` says that the template writes today's date."""
        thinking, keep = request.thinking, bool(request.thinking.keep)
        return cls(
            tuple([(x.name, _digest(x)) for x in request.head]),
            hash(tuple(map(_TEXT, head(request.items)))),
            _digest((request.template_args, thinking.enabled, thinking.effort, keep)),
            date.today() if dated else None,
            _digest(request.constraint) if shows_schema else 0,
        )

    @property
    def size(self) -> int:
        return 200 + 200 * len(self.tools)

    def differs(self, earlier: Self, request: Request) -> Miss | None:
        """The first part of the head that has changed."""
        # Within one reply, a tool that may not be called in this round need not leave the prompt.
        allows = request.tool_choice.allows if request.round.index else lambda _: True
        if self.tools != tuple(x for x in earlier.tools if allows(x[0]) or x in self.tools):
            return "tools"
        if self.system != earlier.system:
            return "system"
        if self.arguments != earlier.arguments:
            return "arguments"
        return "date" if self.day != earlier.day else None


def head(items: Iterable[Item]) -> Iterator[Text]:
    """The system messages that a conversation starts with."""
    for item in items:
        if not (isinstance(item, Text) and item.role in ("system", "developer")):
            return
        yield item


def _digest(value: object) -> int:
    try:
        return hash(msgspec.json.encode(value))
    except (TypeError, RecursionError, UnicodeEncodeError):
        return getrandbits(63)  # Rendering says what is wrong, if anything is.
