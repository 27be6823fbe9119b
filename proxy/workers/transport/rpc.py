"""gRPC towards one worker. Every failure is a `ProxyError`, and deadlines are the caller's.

Unary calls always go through grpcio. Streams carry plain bytes, and may use the lean reader.
"""

import asyncio
import re
import ssl
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from proxy.core.errors import ProxyError, Unavailable, WorkerFailed
from proxy.workers.transport import http2
from proxy.workers.transport.endpoint import CLOSED, MAX_MESSAGE, Endpoint, NoSuchRoute
from proxy.workers.transport.protobuf import declare

_OPTIONS = {
    "grpc.max_receive_message_length": MAX_MESSAGE,
    "grpc.max_send_message_length": -1,
    # A long error message travels in the trailers.
    "grpc.max_metadata_size": 1 << 20,
    "grpc.enable_http_proxy": 0,
    # With no policy, this resends only a call that the server never saw, as after a GOAWAY.
    "grpc.enable_retries": 1,
    "grpc.service_config_disable_resolution": 1,
    # The default back-off grows to two minutes, and channels would share it.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 500,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    "grpc.use_local_subchannel_pool": 1,
}
_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNIMPLEMENTED: 501,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_CODES = {str(code.value[0]): code for code in grpc.StatusCode}
_health = declare("Request { string service = 1; } Response { int32 status = 1; }")
_SERVING = 1
_PEER = re.compile(r"\b(ipv[46]|unix):\S+ ?")


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._metadata = tuple(endpoint.headers.items())
        target = f"unix:{endpoint.socket}" if endpoint.socket else f"dns:///{endpoint.target}"
        options = [*_OPTIONS.items(), ("grpc.default_authority", endpoint.authority)]
        # Despite its name, this is how long an attempt to connect may take.
        options.append(("grpc.min_reconnect_backoff_ms", int(endpoint.connect_timeout * 1000)))
        self._lean = None
        if endpoint.settings.reader == "lean":
            self._lean = http2.Channel(endpoint, partial(_verdict, endpoint))
        self._channel: Any
        if endpoint.tls:
            options.append(("grpc.ssl_target_name_override", endpoint.authority))
            self._channel = grpc.aio.secure_channel(target, _credentials(endpoint), options)
        else:
            self._channel = grpc.aio.insecure_channel(target, options)

    @property
    def dropped(self) -> bool:
        """A channel that has lost its connection stays idle until the next call."""
        return self._channel.get_state() is not grpc.ChannelConnectivity.READY

    async def call(self, method: str, answer: Any, request: bytes = b"") -> Any:
        """Make a unary call, and parse its answer as the message class `answer`."""
        try:
            return answer.FromString(
                await self._channel.unary_unary(method)(request, metadata=self._metadata)
            )
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                raise NoSuchRoute(f"The worker does not serve {method}; check protocol.") from None
            raise _failure(self.endpoint, error) from None
        except grpc.aio.UsageError:
            raise Unavailable(CLOSED) from None
        except DecodeError:
            raise WorkerFailed(f"The worker's answer to {method} is not valid.") from None

    async def check(self, service: str) -> None:
        """Ask gRPC's standard health service."""
        request = _health.Request(service=service).SerializeToString()
        answer = await self.call("/grpc.health.v1.Health/Check", _health.Response, request)
        if answer.status != _SERVING:
            raise Unavailable("The worker reports that it is not serving.")

    def stream(
        self, method: str, request: bytes, headers: Mapping[str, str], joinable: bytes = b""
    ) -> "GrpcioStream | http2.LeanStream":
        """Waiting messages that start with `joinable` may be read as one, which protobuf merges."""
        if self._lean:
            return self._lean.stream(method, request, headers, joinable)
        metadata = (*self._metadata, *headers.items())
        try:
            call = self._channel.unary_stream(method)(request, metadata=metadata)
        except grpc.aio.UsageError:
            raise Unavailable(CLOSED) from None
        return GrpcioStream(self.endpoint, call)

    async def aclose(self) -> None:
        if self._lean:
            self._lean.close()
        await self._channel.close()


@dataclass(slots=True)
class GrpcioStream:
    """The answers to one streaming call."""

    _endpoint: Endpoint
    _call: Any
    waiting = None  # grpcio does not tell.

    async def read(self) -> bytes | None:
        try:
            message = await self._call.read()
        except grpc.aio.AioRpcError as error:
            raise _failure(self._endpoint, error) from None
        except asyncio.CancelledError:
            # grpc.aio raises this too when the channel is closed under a reader.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise Unavailable(CLOSED) from None
        return message if type(message) is bytes else None

    async def rest(self, seconds: float) -> None:
        """grpcio takes no message until it is asked to, so none would gather."""

    async def drain(self) -> None:
        """A stream is reset at no cost to its connection, so `cancel` is enough."""

    def cancel(self) -> None:
        self._call.cancel()


def _failure(endpoint: Endpoint, error: grpc.aio.AioRpcError) -> ProxyError:
    detail = _PEER.sub("", error.details() or "")
    return _error(endpoint, error.code(), detail, dict(error.trailing_metadata() or ()))


def _verdict(endpoint: Endpoint, trailers: Mapping[str, str]) -> ProxyError | None:
    if "grpc-status" not in trailers:
        status = trailers.get(":status", "")
        # A proxy in between answers in plain HTTP; its 400 is no fault of the request.
        known = {"401": 401, "403": 403, "404": 404, "429": 429, "502": 503, "503": 503, "504": 504}
        return endpoint.error(known.get(status, 500), f"HTTP {status[:3]} without a gRPC status")
    code = _CODES.get(trailers["grpc-status"], grpc.StatusCode.UNKNOWN)
    if code is grpc.StatusCode.OK:
        return None
    return _error(endpoint, code, unquote(trailers.get("grpc-message", "")), trailers)


def _error(
    endpoint: Endpoint, code: grpc.StatusCode, detail: str, trailers: Container[str]
) -> ProxyError:
    detail = detail or code.name
    status = _STATUS.get(code, 500)
    if "smg-constraint-failed" in trailers:
        status = 400
    elif status == 429 and "larger than max" in detail:
        status = 413  # gRPC's own size limit shares the status of a full queue.
    return endpoint.error(status, detail)


def _credentials(endpoint: Endpoint) -> grpc.ChannelCredentials:
    settings = endpoint.settings
    # gRPC has authorities of its own, and would miss those that the operator gave the system.
    roots = settings.ca_file or ssl.get_default_verify_paths().cafile
    files = (roots, settings.key_file or settings.cert_file, settings.cert_file)
    return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
