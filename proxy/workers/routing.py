"""Which worker gets a round: the least loaded, unless its conversation is cached on another.

Only whole prompts are remembered. So a request follows an earlier one that it repeats or extends,
while conversations that merely open alike, with one system prompt, spread over all workers.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count

from msgspec import Struct

from proxy.core.request import Caller, GrammarKind
from proxy.workers.worker import Worker

_REMEMBERED = 32_768


class Hint(Struct):
    """All that a pool knows of a round."""

    pieces: Callable[[], Sequence[Hashable]] = tuple
    """Gives the prompt, cut wherever an earlier prompt may have ended."""
    home: str | None = None
    """The worker that is known to hold its start."""
    grammar: GrammarKind | None = None
    resumed: bool = False
    """Its tools have run or its output has begun, so it is not turned away from a full queue."""
    lost: list[Worker] = []
    """The workers that failed while they had it. The pool adds to this."""
    suits: Callable[[Worker], bool] | None = None
    """Which workers can take it. If none can, any is chosen, and sending to it must say why."""
    caller: Caller | None = None
    """Whose turn it takes in the queue."""


class Router:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._turns = count(1)

    def choose(self, hint: Hint, workers: Sequence[Worker]) -> Worker:
        if len(workers) == 1:
            return workers[0]
        digest = 0
        prefixes = [digest := hash((digest, piece)) for piece in hint.pieces()]
        home = hint.home or next(filter(None, map(self._homes.get, reversed(prefixes))), None)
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
