"""From a URL to an adapter. Probing only reads: it never makes a worker generate."""

from contextlib import suppress
from importlib import import_module

from google.protobuf.empty_pb2 import Empty

from proxy.config.models import ModelSettings
from proxy.core.errors import ConfigError, InvalidRequest, WorkerFailed
from proxy.workers.adapter import Adapter
from proxy.workers.engines.base import Engine, GrpcEngine
from proxy.workers.engines.chat import ChatAdapter
from proxy.workers.engines.llamacpp import LlamaCpp
from proxy.workers.engines.sglang import INFO
from proxy.workers.engines.sglang_grpc import SglangGrpc
from proxy.workers.engines.sglang_http import SglangHttp
from proxy.workers.engines.sglang_native import SglangNative
from proxy.workers.engines.trtllm import Trtllm
from proxy.workers.engines.vllm import VllmGrpc, VllmHttp, VllmNative
from proxy.workers.transport.endpoint import Endpoint, NoSuchRoute
from proxy.workers.transport.http import HttpTransport
from proxy.workers.transport.rpc import GrpcTransport, channel_for

_GRPC: dict[str, type[GrpcEngine]] = {
    "vllm": VllmGrpc,
    "vllm-native": VllmNative,
    "sglang": SglangGrpc,
    "sglang-native": SglangNative,
    "trtllm": Trtllm,
}
_HTTP: dict[str, type[Engine[HttpTransport]]] = {
    "vllm": VllmHttp,
    "sglang": SglangHttp,
    "llamacpp": LlamaCpp,
}
_OWN_ROUTES = (
    ("llamacpp", ("/props",), "default_generation_settings"),
    ("sglang", INFO, "model_path"),
)


def check_protocol(settings: ModelSettings) -> None:
    """Raise `ConfigError` for what no worker could put right by coming up."""
    model = f"model {settings.name!r}"
    endpoints = [Endpoint(url, settings.connection) for url in settings.workers]
    for endpoint in endpoints:
        known = ("auto", *_GRPC) if endpoint.grpc else ("auto", *_HTTP, "chat")
        if settings.protocol not in known:
            raise ConfigError(
                f"{model}: protocol {settings.protocol!r} cannot be used with {endpoint.url}; "
                f"over {'gRPC' if endpoint.grpc else 'HTTP'} it is one of {', '.join(known)}"
            )
        # Import its library now, and not on the event loop of a server that is listening.
        if endpoint.grpc:
            channel_for(endpoint)
        else:
            import_module("aiohttp")
    if secured := [endpoint for endpoint in endpoints if endpoint.tls]:
        secured[0].tls_context()
    elif settings.connection.ca_file or settings.connection.cert_file:
        raise ConfigError(
            f"{model}: connection has TLS files, but no worker's URL is grpcs:// or https://"
        )


async def connect(url: str, settings: ModelSettings, address: str | None = None) -> Adapter:
    """An adapter for the worker at `url`, which is dialled at `address` if that is given."""
    endpoint = Endpoint(url, settings.connection, address, settings.pool.connect_timeout)
    transport = GrpcTransport(endpoint) if endpoint.grpc else HttpTransport(endpoint)
    try:
        named = None if settings.protocol == "auto" else settings.protocol
        if isinstance(transport, GrpcTransport):
            return _GRPC[named or await _probe_grpc(transport)](transport, settings)
        engine = _HTTP.get(named or await _probe_http(transport, settings), ChatAdapter)
        return engine(transport, settings)
    except BaseException:
        await transport.aclose()
        raise


async def _probe_grpc(transport: GrpcTransport) -> str:
    for method in "GetModelInfo", "HealthCheck":
        for name, engine in _GRPC.items():
            with suppress(NoSuchRoute):
                await transport.call(f"/{engine.service}/{method}", Empty)
                return name
    raise WorkerFailed(f"The worker serves gRPC, but none of {', '.join(_GRPC)}.")


async def _probe_http(transport: HttpTransport, settings: ModelSettings) -> str:
    """Each engine signs its entries in `/v1/models`; vLLM's Rust frontend adds a suffix."""
    listing = None
    with suppress(NoSuchRoute):
        listing = await transport.get("/v1/models")
    match listing:
        case {"data": [{"owned_by": str(owner)} as card, *_]}:
            # Another's signature is a chat API's, unless the entry has a field of the engines'.
            if (name := owner.partition("-")[0]) in _HTTP or "max_model_len" not in card:
                return name
    for name, paths, key in _OWN_ROUTES:
        with suppress(WorkerFailed, InvalidRequest):
            if isinstance(found := await transport.get(*paths), dict) and key in found:
                return name
    match listing:
        case {"data": _} | [*_]:
            # Only a worker that takes token ids needs a tokenizer.
            return "vllm" if settings.tokenizer else "chat"
    raise WorkerFailed("The worker does not list its models at /v1/models; set protocol.")
