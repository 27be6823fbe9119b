"""The server's certificate, which can be replaced while it listens."""

import ssl

from proxy.config.server import ServerSettings
from proxy.core.errors import ConfigError


def load_certificate(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.cert_file is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    if settings.http == "hypercorn":
        context.set_alpn_protocols(["h2", "http/1.1"])
        context.set_ciphers("ECDHE+AESGCM")  # HTTP/2 forbids most others before TLS 1.3.
    try:
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError:
        raise ConfigError(
            "server.cert_file and server.key_file must be a PEM certificate and its unencrypted key"
        ) from None
    return context


def replace_certificate(listening: ssl.SSLContext, new: ssl.SSLContext) -> None:
    """New handshakes move to `new`, whether or not the client names a server."""
    listening.sni_callback = lambda connection, *_: setattr(connection, "context", new)
