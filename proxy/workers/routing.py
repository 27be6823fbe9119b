"""Which worker gets a round: the least loaded, unless its conversation is cached on another.

Only whole prompts are remembered. So a request follows an earlier one that it repeats or extends,
while conversations that merely open alike, with one system prompt, spread over all workers.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import count

from proxy.core.items import Result, Text
from proxy.core.request import Request
from proxy.workers.worker import Worker

_REMEMBERED = 32_768
_BLOCK = 128
"""A completion's prompt is compared in blocks of this many characters or ids."""


class Router:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._turns = count(1)

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        if len(workers) == 1:
            return workers[0]
        prefixes = _prefixes(request)
        if request.previous is not None:
            home: str | None = request.previous.worker
        else:
            home = next(filter(None, map(self._homes.get, reversed(prefixes))), None)

        chosen = min(workers, key=lambda worker: (worker.load, worker.turn))
        # A warm cache is worth a little imbalance, and no more.
        bearable = chosen.load * 1.25 + 2
        chosen = next((w for w in workers if w.key == home and w.load <= bearable), chosen)

        chosen.turn = next(self._turns)
        if prefixes:
            self._homes[prefixes[-1]] = chosen.key
            self._homes.move_to_end(prefixes[-1])
            if len(self._homes) > _REMEMBERED:
                self._homes.popitem(last=False)
        return chosen


def _prefixes(request: Request) -> list[int]:
    """A hash of the prompt up to each point where an earlier prompt may have ended."""
    pieces: list[object]
    if (raw := request.raw) is not None:
        pieces = [raw[end - _BLOCK : end] for end in range(_BLOCK, len(raw) + 1, _BLOCK)]
    else:
        # Clients rewrite the assistant's turns, for one by dropping thoughts. Inputs stay.
        pieces = [
            item.text
            for item in request.items
            if isinstance(item, Result) or (isinstance(item, Text) and item.role != "assistant")
        ]
    digest = 0
    return [digest := hash((digest, piece)) for piece in pieces]
