"""What both transports share: where a worker is, how to be let in, and what its refusals mean."""

import os
import re
import socket
import ssl
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from proxy.config.connection import ConnectionSettings
from proxy.core.errors import (
    ConfigError,
    InvalidRequest,
    Overloaded,
    ProxyError,
    Unavailable,
    WorkerFailed,
    WorkerTimeout,
)
from proxy.workers.transport.overflow import overflow

MAX_MESSAGE = 64 << 20
"""The most bytes in one message, event or document from a worker."""
CLOSED = "The connection to the worker was closed."
_MAX_DETAIL = 1000
_FULL = re.compile(
    "currently busy|backlog limit"  # vLLM
    "|queue is full|waiting timeout|higher priority request"  # SGLang
    "|server busy"  # Ollama
    "|no slot available",  # llama.cpp
    re.IGNORECASE,
)
"""Engines refuse with 503 when their queue is full, and only their words tell it from an outage."""
_UNSEEN = re.compile(
    "(image|audio) input is not supported|failed to load (image|media)"  # llama.cpp
    "|required for image input|image: unknown format|failed to process inputs"  # Ollama
    "|error while loading (image )?data|while loading multimodal data"  # SGLang
    "|multimodal preprocessing error"  # vLLM's Rust frontend
    "|cannot identify image|image file is truncated|broken data stream"  # Pillow
    "|no endpoints found that support (image|input audio)",  # OpenRouter
    re.IGNORECASE,
)
"""Refusals of an attachment that come as a fault of the server's own, or as a missing route."""


class NoSuchRoute(WorkerFailed):
    """The worker is up, and does not know this route or method."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail
        """The worker's own words."""


class Endpoint:
    def __init__(
        self, url: str, settings: ConnectionSettings, address: str | None = None, timeout: float = 5
    ) -> None:
        """`address` is the IP address to dial. TLS and the host header still use the URL's name."""
        self.url, self.settings, self.address = url, settings, address
        self.connect_timeout = timeout
        scheme, _, rest = url.partition("://")
        self.grpc = scheme.startswith("grpc")
        self.tls = scheme in ("grpcs", "https")
        self.socket = rest if scheme.endswith("+unix") else None
        parts = urlsplit("//localhost" if self.socket else url)
        self.host, self.authority, self.path = parts.hostname or "", parts.netloc, parts.path
        self.port = parts.port or (443 if self.tls else 80)
        host = address or self.host
        self.target = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        """The host and port to dial."""
        key = settings.api_key
        self.headers = {"authorization": f"Bearer {key.get_secret_value()}"} if key else {}

    def tls_context(self, alpn: str = "http/1.1") -> ssl.SSLContext:
        """Raises `ConfigError` if the files cannot be used."""
        files = (self.settings.ca_file, self.settings.cert_file, self.settings.key_file)
        try:
            return _context(*files, alpn, tuple(file.stat().st_mtime for file in files if file))
        except OSError as error:
            raise ConfigError(
                "connection: ca_file, cert_file and key_file must be PEM files, and the key "
                f"unencrypted and the certificate's own ({error.strerror})"
            ) from None

    def error(self, status: int, detail: str) -> ProxyError:
        """The error for an HTTP status, or for what stands for one."""
        if key := self.settings.api_key:
            detail = detail.replace(key.get_secret_value(), "***")
        detail = detail.strip()[:_MAX_DETAIL] or f"status {status}"
        refusal = f"The worker refused the request: {detail}"
        if status in (400, 413, 422):
            return overflow(refusal) or InvalidRequest(refusal)
        # Some engines call it a fault of their own. Only a count shows that it is the request's.
        if status == 500 and (too_long := overflow(refusal)) and too_long.prompt_tokens:
            return too_long
        if status in (404, 500, 501) and _UNSEEN.search(detail):
            return InvalidRequest(refusal, code="unsupported_content")
        if status in (401, 403):
            # Hosted APIs quote part of a wrong key, so the detail stays out.
            return WorkerFailed(
                f"The worker refused the proxy's credentials ({status}); check connection.api_key "
                "or --worker-key.",
                code="worker_unauthorized",
            )
        if status in (404, 405, 501):
            return NoSuchRoute(
                f"The worker lacks the route or the model (see protocol and served_name): {detail}",
                detail,
            )
        if status == 429 or (status == 503 and _FULL.search(detail)):
            return Overloaded(f"The worker is overloaded: {detail}")
        if status == 503:
            return Unavailable(f"The worker is unavailable: {detail}")
        if status in (408, 504):
            return WorkerTimeout(f"The worker timed out: {detail}")
        return WorkerFailed(f"The worker failed: {detail}")


def cause(error: OSError) -> str:
    """Why a connection failed, without the address, which is none of a client's business."""
    match error:
        case ssl.SSLCertVerificationError():
            return f"its certificate was refused ({error.verify_message}); see connection.ca_file"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case TimeoutError():
            return "it did not accept a connection in time (connect_timeout)"
        case socket.gaierror():
            return "its name does not resolve"
    return os.strerror(error.errno).lower() if error.errno else "the connection was closed"


@lru_cache(maxsize=32)
def _context(
    ca: Path | None, cert: Path | None, key: Path | None, alpn: str, _versions: tuple[float, ...]
) -> ssl.SSLContext:
    """Cached, since loading the system's authorities would hold up the event loop each time."""
    context = ssl.create_default_context(cafile=ca)
    context.set_alpn_protocols([alpn])
    if cert:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(cert, key, password="")
    return context
