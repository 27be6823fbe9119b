"""The default reader of gRPC's server streams, on grpcio.

grpcio hands over a message only when asked, and does not tell whether one waits. So a task keeps
asking, and its messages can gather as the lean reader's do.
"""

import asyncio
import re
import ssl
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from proxy.core.errors import ProxyError, Unavailable
from proxy.workers.transport.endpoint import CLOSED, MAX_MESSAGE, Endpoint
from proxy.workers.transport.inbox import NEARLY_FULL, PAUSES, TURNED_AWAY, Inbox, Verdict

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
    "grpc.enable_channelz": 0,
}
_PEER = re.compile(r"\b(ipv[46]|unix):\S+ ?")
_REFUSED = re.compile(r"RST_STREAM with error code 7\b|REFUSED_STREAM")
"""The server did not process the call. grpcio says so only in words, and sends it again once."""


class Channel:
    def __init__(self, endpoint: Endpoint, verdict: Verdict) -> None:
        self._verdict = verdict
        self._metadata = tuple(endpoint.headers.items())
        target = f"unix:{endpoint.socket}" if endpoint.socket else f"dns:///{endpoint.target}"
        options = [*_OPTIONS.items(), ("grpc.default_authority", endpoint.authority)]
        # Despite its name, this is how long an attempt to connect may take.
        options.append(("grpc.min_reconnect_backoff_ms", int(endpoint.connect_timeout * 1000)))
        self._channel: Any
        if endpoint.tls:
            options.append(("grpc.ssl_target_name_override", endpoint.authority))
            self._channel = grpc.aio.secure_channel(target, _credentials(endpoint), options)
        else:
            self._channel = grpc.aio.insecure_channel(target, options)
        self._method = cache(self._channel.unary_stream)

    @property
    def dropped(self) -> bool:
        """A channel that has lost its connection stays idle until the next call."""
        return self._channel.get_state() is not grpc.ChannelConnectivity.READY

    def stream(
        self, method: str, request: bytes, headers: Mapping[str, str], joinable: bytes
    ) -> Inbox:
        metadata = (*self._metadata, *headers.items())
        start = partial(self._method(method), request, metadata=metadata)
        return _Stream(start, self._verdict, joinable)

    async def aclose(self) -> None:
        await self._channel.close()


class _Stream(Inbox):
    def __init__(self, start: Callable[[], Any], verdict: Verdict, joinable: bytes) -> None:
        super().__init__(joinable)
        self._verdict = verdict
        self._room: asyncio.Future[None] | None = None
        self._pump: asyncio.Task[None] | None = self._loop.create_task(self._run(start))

    def cancel(self) -> None:
        if self._pump is not None:
            self._pump.cancel()
            self.end(Unavailable("The call was cancelled."))

    def end(self, error: ProxyError | None) -> None:
        self._pump = None  # Its frames refer back to this, and keep the connection open.
        super().end(error)

    def _reopen(self) -> None:
        self._owed = 0
        if self._room is not None and not self._room.done():
            self._room.set_result(None)

    async def _run(self, start: Callable[[], Any]) -> None:
        error: ProxyError | None = Unavailable(CLOSED)
        try:
            error = await self._call(start)
        except grpc.aio.UsageError:
            pass  # The channel is closed. Under a call, that cancels this task.
        finally:
            if not self._ended:
                self.end(error)

    async def _call(self, start: Callable[[], Any]) -> ProxyError | None:
        pauses, answered = iter(PAUSES), False
        while True:
            call = start()
            try:
                while type(message := await call.read()) is bytes:
                    answered = True
                    self.waiting.append(message)
                    self._owed += len(message) + 5
                    if self._owed > NEARLY_FULL:
                        self._wake()
                        self._room = self._loop.create_future()
                        await self._room
                    elif not self._resting:
                        self._wake()
                return None
            except grpc.aio.AioRpcError as error:
                if answered or not _REFUSED.search(error.details() or ""):
                    return self._verdict(_trailers(error))
            finally:
                call.cancel()
            if (pause := next(pauses, None)) is None:
                return Unavailable(TURNED_AWAY)
            await asyncio.sleep(pause)


def _trailers(error: grpc.aio.AioRpcError) -> dict[str, Any]:
    detail = quote(_PEER.sub("", error.details() or ""))
    status = {"grpc-status": str(error.code().value[0]), "grpc-message": detail}
    return dict(error.trailing_metadata() or ()) | status


def _credentials(endpoint: Endpoint) -> grpc.ChannelCredentials:
    settings = endpoint.settings
    # gRPC has authorities of its own, and would miss those that the operator gave the system.
    roots = settings.ca_file or ssl.get_default_verify_paths().cafile
    files = (roots, settings.key_file or settings.cert_file, settings.cert_file)
    return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
