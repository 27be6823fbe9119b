"""OTLP export, set up from `[telemetry]` and the standard `OTEL_*` variables.

Nothing is exported, or even imported, until an endpoint is named. Exporting runs in threads behind
a bounded queue, so a dead collector costs requests nothing.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import structlog
from opentelemetry import trace

from proxy.config.telemetry import TelemetrySettings
from proxy.core.errors import ConfigError
from proxy.telemetry import tracing

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource

log = structlog.get_logger("proxy.app")

_FLUSH_SECONDS = 3
_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@contextmanager
def exporting(
    settings: TelemetrySettings, *, traces: bool = True, metrics: bool = True
) -> Iterator[None]:
    """Export for the length of the block, then flush for a few seconds at most."""
    flushes: list[Callable[[], object]] = []
    try:
        if traces and (exporter := _exporter(settings, "traces")):
            flushes.append(_start_traces(settings, exporter))
        if metrics and settings.export_metrics and (exporter := _exporter(settings, "metrics")):
            from proxy.telemetry.otlp_metrics import start_metrics

            flushes.append(start_metrics(exporter, _resource(settings)))
    except ConfigError:
        raise
    except Exception as error:  # The SDK raises all kinds, in words that may quote a header.
        names = sorted(name for name in os.environ if name.startswith("OTEL_"))
        raise ConfigError(
            f"the OTLP exporter cannot start ({type(error).__name__}); "
            f"see {', '.join(['[telemetry]', *names])}"
        ) from None
    try:
        yield
    finally:
        threads = [threading.Thread(target=flush, daemon=True) for flush in flushes]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + _FLUSH_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())


def _variable(signal: str, name: str) -> str | None:
    specific = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{name}")
    return specific or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _wanted(settings: TelemetrySettings, signal: str) -> bool:
    """The variable is often set for a whole fleet, so another exporter in it stops nothing."""
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    chosen = set(os.environ.get(variable, "").lower().replace(",", " ").split())
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or "none" in chosen:
        return False
    served = {"otlp", "prometheus"} if signal == "metrics" else {"otlp"}
    if others := sorted(chosen - served):
        log.warning("exporters not supported, and ignored", variable=variable, exporters=others)
    return "otlp" in chosen if chosen else bool(settings.endpoint or _variable(signal, "ENDPOINT"))


def _protocol(settings: TelemetrySettings, signal: str) -> str:
    # 4317 is OTLP's port for gRPC, and those who name it seldom name the protocol too.
    endpoint = settings.endpoint or _variable(signal, "ENDPOINT") or ""
    usual = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
    asked = (settings.protocol or _variable(signal, "PROTOCOL") or "").strip().lower() or usual
    if asked in ("grpc", "http/protobuf"):
        return asked
    # Collectors take JSON and protobuf at the same address.
    used = "http/protobuf" if asked.startswith("http") else usual
    log.warning("otlp protocol not supported", signal=signal, asked=asked, used=used)
    return used


def _exporter(settings: TelemetrySettings, signal: str) -> Any:
    """The exporter for `traces` or `metrics`, or None if that signal is not exported."""
    if not _wanted(settings, signal):
        return None
    endpoint, protocol = settings.endpoint, _protocol(settings, signal)
    if endpoint and protocol != "grpc":
        endpoint = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/{signal}"
    module, name = ("trace", "Span") if signal == "traces" else ("metric", "Metric")
    package = f"opentelemetry.exporter.otlp.proto.{protocol.partition('/')[0]}"
    headers = {key: value.get_secret_value() for key, value in settings.headers.items()}
    exporter = getattr(import_module(f"{package}.{module}_exporter"), f"OTLP{name}Exporter")
    return exporter(endpoint=endpoint, headers=headers or None)


def _resource(settings: TelemetrySettings) -> "Resource":
    from opentelemetry.sdk.resources import Resource

    found = Resource.create({"service.version": version("llm-edge-proxy")})
    unnamed = str(found.attributes["service.name"]).startswith("unknown_service")
    if settings.service_name or unnamed:
        return found.merge(Resource({"service.name": settings.service_name or "proxy"}))
    return found


def _start_traces(settings: TelemetrySettings, exporter: Any) -> Callable[[], object]:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

    from proxy.telemetry.otlp_spans import SpanQueue

    ratio = settings.sample_ratio
    sampler = None if ratio is None else ParentBasedTraceIdRatio(ratio)
    provider = TracerProvider(sampler, _resource(settings), shutdown_on_exit=False)
    provider.add_span_processor(SpanQueue(exporter))
    trace.set_tracer_provider(provider)  # The MCP SDK opens its spans on the global one.
    tracing.tracer = provider.get_tracer("proxy")
    capture = os.environ.get(_CAPTURE, "").upper() in ("SPAN_ONLY", "SPAN_AND_EVENT", "TRUE")
    chosen = settings.capture_content
    tracing.capture_content = capture if chosen is None else chosen
    return provider.shutdown
