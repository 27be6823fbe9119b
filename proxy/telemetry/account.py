"""Where one request's time went, noted by the layers that it passes, once for each round."""

import re
from contextvars import ContextVar
from time import perf_counter

from proxy.core.errors import ProxyError

_MAX_ERROR = 300
_QUOTED = re.compile(r"""(?<![^\W_])[bf]?(['"`]).*?(?:(?<!\\)\1(?!\w)|$)""")


class Stopwatch:
    """Runs while anything is inside it, so parallel choices and calls do not count twice."""

    _inside = 0
    _since = _total = 0.0

    def start(self) -> float:
        now = perf_counter()
        if not self._inside:
            self._since = now
        self._inside += 1
        return now

    def stop(self) -> float:
        now = perf_counter()
        self._inside -= 1
        if not self._inside:
            self._total += now - self._since
        return now

    @property
    def seconds(self) -> float:
        return self._total + (perf_counter() - self._since if self._inside else 0)


class Account:
    served: str | None = None
    """The configured name of the model that the request was routed to."""
    worker: str | None = None
    """The last one that it was sent to."""
    rounds = 0
    first_token: float | None = None
    failures = 0
    """How often a worker failed it. `failed_worker` and `engine_error` tell of the last time."""
    failed_worker: str | None = None
    engine_error: str | None = None

    def __init__(self) -> None:
        self.began = perf_counter()
        self.queue, self.tools = Stopwatch(), Stopwatch()

    def answered(self, new_round: bool) -> None:
        self.rounds += new_round
        if self.first_token is None:
            self.first_token = perf_counter() - self.began

    def failed(self, worker: str, error: ProxyError) -> str:
        """Note a worker's fault, and return its words as they may be logged."""
        self.failures += 1
        self.failed_worker, self.engine_error = worker, _unquoted(error.message)
        return self.engine_error


ACCOUNT: ContextVar[Account | None] = ContextVar("account", default=None)


def account() -> Account:
    """That of the current request. Outside of one, what is noted goes nowhere."""
    return ACCOUNT.get() or Account()


def _unquoted(message: str) -> str:
    """Where an engine's error repeats a request, it puts that in quotes, or on further lines."""
    return _QUOTED.sub("'***'", message.partition("\n")[0][:_MAX_ERROR])
