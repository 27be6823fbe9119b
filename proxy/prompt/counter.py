"""Tokenizes a long prompt only for as long as that can be of use.

It stops between two pieces, once the prompt is known not to fit or nobody waits for it.
"""

from contextvars import ContextVar

from proxy.core.errors import ContextOverflow, ProxyError
from proxy.model.pieces import Encode, in_pieces

EXACT = 2**20
"""Characters. A prompt up to this size is counted whole even if it does not fit, since agents use
the number to decide how much of their history to drop."""
_MOST_TOKENS = 2**22
"""It stands in for a context length that is not known."""


class Waiter:
    """The request that a thread's work on a prompt is for."""

    gone = False


WAITER: ContextVar[Waiter | None] = ContextVar("waiter", default=None)


class Counter:
    def __init__(self, context: int | None, param: str, slack: int = 0) -> None:
        """`slack` is how many tokens beyond the context are let through."""
        self._context, self._param = context, param
        self._most = (context or _MOST_TOKENS) + slack
        self._chars = self._tokens = 0

    def encode(self, encode: Encode, text: str) -> list[int]:
        """The ids of one more part of the prompt."""
        ids: list[int] = []
        start = 0
        self._check()
        for end, piece in in_pieces(encode, text):
            ids += piece
            self._chars += end - start
            self._tokens += len(piece)
            if (start := end) < len(text):
                self._check()
        return ids

    def take_back(self, text: str, ids: list[int]) -> None:
        """These ids are not used after all."""
        self._chars -= len(text)
        self._tokens -= len(ids)

    def _check(self) -> None:
        if (waiter := WAITER.get()) and waiter.gone:
            raise ProxyError("The request has ended.")
        if self._tokens > self._most and self._chars >= EXACT:
            bound = (
                f"the model's maximum context length is {self._context} tokens"
                if self._context
                else f"the proxy takes {_MOST_TOKENS} for a model of unknown context length"
            )
            raise ContextOverflow(
                f"The prompt has at least {self._tokens} tokens, but {bound}. Shorten the prompt.",
                prompt_tokens=self._tokens,
                context_length=self._context,
                param=self._param,
            )
