"""Who may call: API keys, and the checks that keep web pages away from a local proxy.

A page can send a form or plain text to any address without asking, and can point its own name at
loopback. So a body must be declared JSON, an `Origin` must be allowed, and a proxy that trusts
loopback in place of keys answers only to loopback's names.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

from proxy.config.callers import CallerSettings
from proxy.config.server import ServerSettings, is_loopback
from proxy.config.slips import check_key
from proxy.config.text import read_text
from proxy.core.errors import ConfigError, Forbidden, Refused
from proxy.core.request import Caller
from proxy.store.records import FORMERLY


class Guard:
    def __init__(self, settings: ServerSettings, callers: Sequence[CallerSettings] = ()) -> None:
        self._named = _named(callers)
        self._digests = {_digest(key.encode()) for key in keys(settings)}.union(self._named)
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
            # The time that a look-up takes can tell of a digest at most, and never of a key.
            digest = _digest(key.encode("latin-1"))
            if caller := self._named.get(digest):
                FORMERLY.set((caller.id, digest[:32]))
                return replace(caller, headers=headers)
            # Without configured keys any key is let in, and still scopes what is stored.
            if not self._digests or digest in self._digests:
                return Caller(digest[:32], headers)
        if self._digests:
            message = "Send a valid API key, as 'Authorization: Bearer' or 'x-api-key'."
            raise Refused(401, "invalid_api_key", message)
        return Caller(headers=headers)


def keys(settings: ServerSettings | CallerSettings, table: str = "server") -> Iterator[str]:
    for key in settings.api_keys:
        yield key.get_secret_value().strip()
    for path in settings.api_key_files:
        lines = [line.strip() for line in read_text(path).splitlines()]
        found = [line for line in lines if line and not line.startswith("#")]
        if not found:
            raise ConfigError(f"{table}.api_key_files: {path} holds no key")
        for line in found:
            check_key(line, f"{table}.api_key_files: {path}")
            yield line


def _named(callers: Sequence[CallerSettings]) -> dict[str, Caller]:
    """The callers, by the digests of their keys."""
    named: dict[str, Caller] = {}
    for index, each in enumerate(callers):
        caller = Caller(
            f"caller:{each.name}",
            name=each.name,
            models=None if each.models is None else frozenset(each.models + each.adapters),
            mcp_servers=None if each.mcp_servers is None else frozenset(each.mcp_servers),
            priority=each.priority,
            salt=each.cache_salt.get_secret_value() if each.cache_salt else None,
        )
        for key in keys(each, f"callers[{index}]"):
            if (first := named.setdefault(_digest(key.encode()), caller)) is not caller:
                raise ConfigError(f"the callers {first.name} and {each.name} have the same key")
    return named


@lru_cache(64)
def _digest(key: bytes) -> str:
    return hashlib.sha256(b"proxy caller\0" + key).hexdigest()
