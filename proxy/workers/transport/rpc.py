"""gRPC towards one worker. Every failure is a `ProxyError`, and deadlines are the caller's.

All calls share one connection, health checks included, so a check fails where a round would.
"""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from google.protobuf.message import DecodeError

from proxy.core.errors import ProxyError, Unavailable, WorkerFailed
from proxy.workers.transport import http2
from proxy.workers.transport.endpoint import Endpoint, NoSuchRoute
from proxy.workers.transport.inbox import Inbox
from proxy.workers.transport.protobuf import declare

if TYPE_CHECKING:
    from proxy.workers.transport import grpcio

_FAULTS = {
    "1": ("CANCELLED", 500),
    "3": ("INVALID_ARGUMENT", 400),
    "4": ("DEADLINE_EXCEEDED", 504),
    "5": ("NOT_FOUND", 404),
    "6": ("ALREADY_EXISTS", 500),
    "7": ("PERMISSION_DENIED", 403),
    "8": ("RESOURCE_EXHAUSTED", 429),
    "9": ("FAILED_PRECONDITION", 500),
    "10": ("ABORTED", 500),
    "11": ("OUT_OF_RANGE", 400),
    "12": ("UNIMPLEMENTED", 501),
    "13": ("INTERNAL", 500),
    "14": ("UNAVAILABLE", 503),
    "15": ("DATA_LOSS", 500),
    "16": ("UNAUTHENTICATED", 401),
}
"""For each gRPC status, its name and the HTTP status that means the same."""
_health = declare("Request { string service = 1; } Response { int32 status = 1; }")
_SERVING = 1


def channel_for(endpoint: Endpoint) -> "type[http2.Channel | grpcio.Channel]":
    """grpcio is imported late: it takes 7 MB that other readers and protocols do not need."""
    if endpoint.settings.reader == "lean":
        return http2.Channel
    from proxy.workers.transport import grpcio

    return grpcio.Channel


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._channel = channel_for(endpoint)(endpoint, partial(_verdict, endpoint))

    @property
    def dropped(self) -> bool:
        return self._channel.dropped

    async def call(self, method: str, answer: Any, request: bytes = b"") -> Any:
        """Make a unary call, and parse its answer as the message class `answer`."""
        messages = self.stream(method, request, {})
        try:
            if (message := await messages.read()) is None or await messages.read() is not None:
                raise DecodeError
            return answer.FromString(message)
        except NoSuchRoute:
            raise NoSuchRoute(f"The worker does not serve {method}; check protocol.") from None
        except DecodeError:
            raise WorkerFailed(f"The worker's answer to {method} is not valid.") from None
        finally:
            messages.cancel()

    async def check(self, service: str) -> None:
        """Ask gRPC's standard health service."""
        request = _health.Request(service=service).SerializeToString()
        answer = await self.call("/grpc.health.v1.Health/Check", _health.Response, request)
        if answer.status != _SERVING:
            raise Unavailable("The worker reports that it is not serving.")

    def stream(
        self, method: str, request: bytes, headers: Mapping[str, str], joinable: bytes = b""
    ) -> Inbox:
        return self._channel.stream(method, request, headers, joinable)

    async def aclose(self) -> None:
        await self._channel.aclose()


def _verdict(endpoint: Endpoint, trailers: Mapping[str, str]) -> ProxyError | None:
    if "grpc-status" not in trailers:
        plain = trailers.get(":status", "")
        # A proxy in between answers in plain HTTP; its 400 is no fault of the request.
        known = {"401": 401, "403": 403, "404": 404, "429": 429, "502": 503, "503": 503, "504": 504}
        return endpoint.error(known.get(plain, 500), f"HTTP {plain[:3]} without a gRPC status")
    if trailers["grpc-status"] == "0":
        return None
    name, status = _FAULTS.get(trailers["grpc-status"], ("UNKNOWN", 500))
    detail = unquote(trailers.get("grpc-message", "")) or name
    if "smg-constraint-failed" in trailers:
        status = 400
    elif status == 429 and "larger than max" in detail:
        status = 413  # gRPC's own size limit shares the status of a full queue.
    return endpoint.error(status, detail)
