"""A request on one of an engine's own routes. It is queued, routed and retried as a round is.

Engines answer 500 to input that they cannot take, so only an outage counts against a worker here.
"""

from dataclasses import dataclass

from proxy.core.encoding import encoded
from proxy.core.errors import NotFound, WorkerFailed
from proxy.core.request import Caller, Json, Serving
from proxy.telemetry.tracing import trace_headers
from proxy.workers.engines.base import Engine
from proxy.workers.lease import Attempt
from proxy.workers.pool import Pool
from proxy.workers.routing import Hint
from proxy.workers.serving import suits, unmet, with_serving
from proxy.workers.transport.endpoint import NoSuchRoute
from proxy.workers.transport.http import HttpTransport
from proxy.workers.worker import Worker


@dataclass(slots=True)
class _Outcome:
    """The source of a lease that has no events."""

    answer: bytes | WorkerFailed = b""

    async def read(self) -> bool:
        return True

    def cancel(self) -> None:
        pass


def http_of(worker: Worker) -> HttpTransport | None:
    transport = worker.adapter.transport if isinstance(worker.adapter, Engine) else None
    return transport if isinstance(transport, HttpTransport) else None


async def relay(
    pool: Pool, path: str, body: Json, caller: Caller, serving: Serving
) -> tuple[bytes, list[str]]:
    """Post `body` to a worker, under the name by which that one knows the model.

    Returns its answer, and warnings.
    """
    outcome, honours = _Outcome(), suits(serving)

    def can_take(worker: Worker) -> bool:
        return http_of(worker) is not None and (honours is None or honours(worker))

    async def send(worker: Worker) -> Attempt[bool]:
        if (transport := http_of(worker)) is None:
            message = f"This model's workers speak gRPC, and {path} needs one that speaks HTTP."
            raise NotFound(message, param="model", code="route_not_served")
        named = body | {"model": worker.info.model or body["model"]}
        data = await encoded(with_serving(named, serving, worker))
        try:
            outcome.answer = await transport.fetch("POST", path, data, trace_headers())
        except NoSuchRoute as error:
            message = f"This model's worker does not serve {path}: {error.detail}"
            raise NotFound(message, param="model", code="route_not_served") from None
        except WorkerFailed as error:
            outcome.answer = error
        return Attempt(outcome, lambda _: [], bool)

    lease = await pool.lease(Hint(caller=caller, suits=can_take), send)
    await lease.aclose()
    if isinstance(outcome.answer, WorkerFailed):
        raise outcome.answer
    return outcome.answer, unmet(serving, lease.worker)
