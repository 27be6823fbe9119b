"""What a pool is told of a round, so that it can choose a worker."""

from collections.abc import Callable, Hashable
from functools import partial

from proxy.core.items import Result, Text
from proxy.core.request import Request
from proxy.workers.routing import Hint
from proxy.workers.serving import suits
from proxy.workers.worker import Worker

_BLOCK = 128
"""A completion's prompt is compared in blocks of this many characters or ids."""


def hint(request: Request) -> Hint:
    previous, grammar = request.round.previous, request.grammar
    fits = suits(request.serving)
    return Hint(
        partial(_pieces, request),
        previous.worker if previous else None,
        grammar.kind if grammar else None,
        request.round.resumed,
        caller=request.caller,
        suits=_seeing(fits) if request.prompt and request.prompt.images else fits,
    )


def _seeing(fits: Callable[[Worker], bool] | None) -> Callable[[Worker], bool]:
    return lambda worker: not worker.info.blind and (fits is None or fits(worker))


def _pieces(request: Request) -> list[Hashable]:
    serving, pieces = request.serving, _inputs(request)
    if pieces and (serving.adapter or serving.salt):  # No other's cache is of use to it.
        pieces[0] = serving.adapter, serving.salt, pieces[0]
    return pieces


def _inputs(request: Request) -> list[Hashable]:
    if (raw := request.raw) is not None:
        return [raw[end - _BLOCK : end] for end in range(_BLOCK, len(raw) + 1, _BLOCK)]
    # Clients rewrite the assistant's turns, for one by dropping thoughts. Inputs stay.
    return [
        (item.text, item.media) if item.media else item.text
        for item in request.items
        if isinstance(item, Result) or (isinstance(item, Text) and item.role != "assistant")
    ]
