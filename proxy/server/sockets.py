"""The socket that the server listens on."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from proxy.config.server import ServerSettings
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError

BACKLOG = 2048
LAST_SECONDS = 0.5
"""What a connection has after the drain to take its last bytes, before it is cut."""


def bind(settings: Settings, port: int | None = None, *, shared: bool = False) -> socket.socket:
    """A socket that is not yet listening, so that clients are refused until the proxy is up."""
    host, port = settings.server.host, settings.server.port if port is None else port
    with _explained(host, port), ExitStack() as on_failure:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = on_failure.enter_context(socket.socket(family))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        limit_sending(sock, settings)
        sock.bind((host, port))
        on_failure.pop_all()
    return sock


def limit_sending(sock: socket.socket, settings: Settings) -> None:
    """Servers close a connection only once it is flushed, which a stalled reader prevents."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        patience = min(int(settings.limits.send_timeout * 1000) + 1000, 2**31 - 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)


def listen(sock: socket.socket) -> None:
    """Two processes can bind one port, and the later to listen fails here."""
    with _explained(*sock.getsockname()[:2]):
        sock.listen(BACKLOG)


def url(settings: ServerSettings, sock: socket.socket) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.cert_file else 'http'}://{host}:{sock.getsockname()[1]}"


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # The latter, for a name that cannot be encoded.
        cause = getattr(error, "strerror", error)
        message = f"cannot listen on {host}:{port}: {cause}; see server.host and server.port"
        raise ConfigError(message) from None
