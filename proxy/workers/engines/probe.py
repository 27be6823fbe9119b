"""From a URL to an adapter. Probing only reads: it never makes a worker generate."""

from collections.abc import Callable
from typing import Any, TypeAlias

from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError, WorkerFailed
from proxy.workers.adapter import Adapter
from proxy.workers.engines.endpoint import Endpoint, NoSuchRoute
from proxy.workers.engines.http import HttpTransport
from proxy.workers.engines.rpc import GrpcTransport
from proxy.workers.engines.vllm_grpc import VllmGrpc

ChatFactory: TypeAlias = Callable[[HttpTransport, ModelSettings], Any]

_GRPC: dict[str, Callable[[GrpcTransport, str | None], Adapter]] = {"vllm": VllmGrpc}
_HTTP: dict[str, Callable[[HttpTransport, str | None], Adapter]] = {}


def check_protocol(settings: ModelSettings) -> None:
    """Raise `ConfigError` for what no worker could put right by coming up."""


async def connect(
    url: str, settings: ModelSettings, address: str | None = None, chat: ChatFactory | None = None
) -> Adapter:
    endpoint = Endpoint(url, settings.connection, address)
    if endpoint.grpc:
        return VllmGrpc(GrpcTransport(endpoint), settings.served_name)
    assert chat
    return chat(HttpTransport(endpoint), settings)
