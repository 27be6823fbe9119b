"""The one way to change the course of a round: keep its output up to a point, append, and go on.

The client sees one reply and one usage, however many workers wrote it. Whoever steers must not take
back what it has passed on.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from proxy.core.request import Grammar


class Steering(Protocol):
    provisional: bool
    """The `ids` so far may yet change, so no client is told them before the end. Whoever may come
    to use `keep` sets it at the start."""

    @property
    def prompt_tokens(self) -> int: ...

    @property
    def ids(self) -> Sequence[int] | None:
        """The output so far. None if the worker has left some out."""

    @property
    def tokens(self) -> int:
        """The length of the output so far."""

    @property
    def reasoning_tokens(self) -> int: ...

    @property
    def limit(self) -> int:
        """The most tokens that the output may have."""

    @property
    def thinking(self) -> bool:
        """Whether the output so far ends inside a thought."""

    def output(self) -> str:
        """The output so far, with its markup. This takes time in proportion to its length."""

    def length(self, text: str) -> int:
        """How many tokens `text` would take if it were appended."""

    def watch(self, tokens: int, callback: Callable[[], Awaitable[object]]) -> None:
        """Await `callback` once, when the output has that many tokens and ends in a whole
        character. No later token has been read by then."""

    async def go_on(
        self,
        cause: str,
        *,
        append: str = "",
        keep: int | None = None,
        grammar: Grammar | None = None,
        within: str = "",
        calls: int = 0,
    ) -> None:
        """Have a worker continue the output, after `append`, which is read as the model's own.

        `cause` is a fixed word for the metric. Without a new `grammar`, the request's still holds.
        With `keep`, only so many characters of `output` stay, and the rest is read afresh: outside
        any thought, after so many `calls`, and `within` this markup, which the kept text left open.
        If it raises a `ProxyError`, the round goes on as if it had not been called.
        """
