"""Who may call: API keys, and the checks that keep web pages away from a local proxy.

A page can send a form or plain text to any address without asking, and can point its own name at
loopback. So a body must be declared JSON, an `Origin` must be allowed, and a proxy that trusts
loopback in place of keys answers only to loopback's names.
"""

import hashlib
import hmac
from collections.abc import Iterator, Mapping

from proxy.config.server import ServerSettings, is_loopback
from proxy.config.text import read_text
from proxy.core.errors import ConfigError, Forbidden, Refused
from proxy.core.request import Caller


class Guard:
    def __init__(self, settings: ServerSettings) -> None:
        self._digests = [_digest(key.encode()) for key in keys(settings)]
        self._may_be_open = settings.allow_unauthenticated
        self._origins = settings.cors_origins
        self._hosts = {host.lower() for host in settings.allowed_hosts}
        trusts_loopback = is_loopback(settings.host) and not self._digests
        self._any_host = "*" in self._hosts or not (self._hosts or trusts_loopback)

    def check_after(self, previous: "Guard") -> None:
        """A file that was saved by half, or without its keys, must not open the proxy to all."""
        if previous._digests and not (self._digests or self._may_be_open):
            raise ConfigError(
                "this would remove every API key, and let anyone in; "
                "if that is meant, set server.allow_unauthenticated = true"
            )

    def admit(self, method: str, headers: Mapping[str, str]) -> Caller:
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            raise Forbidden("Requests from this Origin are not allowed (server.cors_origins).")
        if not self._any_host:
            host = headers.get("host", "").lower()
            host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if host not in self._hosts and not is_loopback(host):
                raise Forbidden("Requests for this Host are not allowed (server.allowed_hosts).")
        caller = self._identify(headers)
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and media_type != "application/json":
            message = "Send the header 'Content-Type: application/json'."
            raise Refused(415, "unsupported_media_type", message)
        return caller

    def _identify(self, headers: Mapping[str, str]) -> Caller:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key")]
        for key in filter(None, offered):
            digest = _digest(key.encode("latin-1"))
            # Without configured keys any key is let in, and still scopes what is stored.
            if not self._digests or sum(hmac.compare_digest(digest, d) for d in self._digests):
                return Caller(digest[:32], headers)
        if self._digests:
            message = "Send a valid API key, as 'Authorization: Bearer' or 'x-api-key'."
            raise Refused(401, "invalid_api_key", message)
        return Caller(headers=headers)


def keys(settings: ServerSettings) -> Iterator[str]:
    for key in settings.api_keys:
        yield key.get_secret_value().strip()
    for path in settings.api_key_files:
        lines = [line.strip() for line in read_text(path).splitlines()]
        found = [line for line in lines if line and not line.startswith("#")]
        if not found:
            raise ConfigError(f"server.api_key_files: {path} holds no key")
        yield from found


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"proxy caller\0" + key).hexdigest()
