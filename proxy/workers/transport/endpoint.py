"""What both transports share: where a worker is, how to be let in, and what its refusals mean."""

import ssl
from dataclasses import dataclass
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


class NoSuchRoute(WorkerFailed):
    """The worker is up, and does not know this route or method."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    """As `WorkerUrl` leaves it."""
    settings: ConnectionSettings
    address: str | None = None
    """The IP address to dial. The URL's name still serves for TLS and as the host."""
    connect_timeout: float = 5

    @property
    def grpc(self) -> bool:
        return self.url.startswith("grpc")

    @property
    def tls(self) -> bool:
        return self.url.startswith(("grpcs:", "https:"))

    @property
    def socket(self) -> str | None:
        scheme, _, path = self.url.partition("://")
        return path if scheme.endswith("+unix") else None

    @property
    def host(self) -> str:
        return "localhost" if self.socket else urlsplit(self.url).hostname or ""

    @property
    def authority(self) -> str:
        return "localhost" if self.socket else urlsplit(self.url).netloc

    @property
    def path(self) -> str:
        return "" if self.socket else urlsplit(self.url).path

    @property
    def port(self) -> int:
        return urlsplit(self.url).port or (443 if self.tls else 80)

    @property
    def target(self) -> str:
        """The host and port to dial."""
        host = self.address or self.host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"

    @property
    def headers(self) -> dict[str, str]:
        key = self.settings.api_key
        return {"authorization": f"Bearer {key.get_secret_value()}"} if key else {}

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
        if status in (401, 403):
            # Hosted APIs quote part of a wrong key, so the detail stays out.
            return WorkerFailed(
                f"The worker refused the proxy's credentials ({status}); check connection.api_key.",
                code="worker_unauthorized",
            )
        if status in (404, 405, 501):
            return NoSuchRoute(
                f"The worker lacks the route or the model (see protocol and served_name): {detail}"
            )
        if status == 429:
            return Overloaded(f"The worker is overloaded: {detail}")
        if status == 503:
            return Unavailable(f"The worker is unavailable: {detail}")
        if status in (408, 504):
            return WorkerTimeout(f"The worker timed out: {detail}")
        return WorkerFailed(f"The worker failed: {detail}")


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
