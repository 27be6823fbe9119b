"""`[models.connection]`: how workers are addressed and reached.

A worker's URL is safe to log: one that holds credentials or a query is refused, and never echoed.
"""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, SecretStr, field_validator, model_validator

from proxy.config.base import LocalFile, Table

_PORTS = {"grpc": None, "grpcs": 443, "http": 80, "https": 443}
_SOCKETS = ("grpc+unix", "http+unix")
_HOST = re.compile(r"[\w.-]+|[0-9a-f:.]+(%\w+)?", re.ASCII)
VERSIONED = re.compile(r"/v\d[a-z0-9]*(/|$)")
"""Found in a path that names its API's version, such as `/v1beta/openai`."""


def _normalise(url: str) -> str:
    scheme, separator, rest = url.strip().partition("://")
    scheme = scheme.lower()
    if not separator or scheme not in (*_PORTS, *_SOCKETS):
        schemes = ", ".join(f"{name}://" for name in (*_PORTS, *_SOCKETS))
        raise ValueError(f"a worker's URL starts with one of {schemes}")
    if scheme in _SOCKETS:
        if not rest.startswith("/") or rest.endswith("/"):
            raise ValueError(f"give the socket's absolute path, as in {scheme}:///run/worker.sock")
        return f"{scheme}://{rest}"
    if any(mark in rest for mark in "@?#"):
        raise ValueError(
            "a worker's URL takes no credentials, query or fragment; "
            "a key goes in connection.api_key"
        )
    try:
        parts = urlsplit(f"//{rest}")
        port = parts.port
    except ValueError:
        raise ValueError("the host or port is not valid; an IPv6 address needs [ ]") from None
    if not _HOST.fullmatch(parts.hostname or "") or port == 0 or " " in parts.path:
        raise ValueError("the host, port or path is not valid")
    if port is None and _PORTS[scheme] is None:
        raise ValueError("a grpc:// URL needs a port, as in grpc://127.0.0.1:50051")
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    if not VERSIONED.search(root := path.removesuffix("/v1")):
        path = root
    if path and scheme.startswith("grpc"):
        raise ValueError("a gRPC URL takes no path")
    return f"{scheme}://{parts.netloc.lower().rstrip(':')}{path}"


WorkerUrl = Annotated[str, AfterValidator(_normalise)]


class ConnectionSettings(Table):
    api_key: SecretStr | None = None
    """Sent as a bearer token."""
    ca_file: LocalFile | None = None
    """The authorities to trust, in place of the system's."""
    cert_file: LocalFile | None = None
    """The proxy's own certificate, for mutual TLS."""
    key_file: LocalFile | None = None
    """Left out: the key is in `cert_file`."""
    reader: Literal["grpcio", "lean"] = "grpcio"
    """What reads gRPC streams. `lean` costs less CPU for each token."""

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        # A key that came from a file often ends in a newline.
        text = key.get_secret_value().strip() if key else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("a key holds only printable ASCII characters")
        return SecretStr(text) if text else None

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self
