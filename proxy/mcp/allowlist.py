"""Where a request's own `server_url` may point.

An entry fixes the scheme, the host and the port, and allows its path and all below it. A host
written `*.example.com` allows every subdomain.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

LEADS_OUTSIDE = "it leads to a URL outside mcp.allowed_urls"
_PLAIN = re.compile(r"[!-\[\]-~]+")  # Printable ASCII with no space or backslash.


class _Place(NamedTuple):
    scheme: str
    host: str
    port: int | None
    path: str


def _place(url: str) -> _Place:
    parts = urlsplit(url)
    port = {"http": 80, "https": 443}.get(parts.scheme) if parts.port is None else parts.port
    return _Place(parts.scheme, parts.hostname or "", port, parts.path.rstrip("/") + "/")


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [_place(entry) for entry in entries]

    def allows(self, url: str) -> bool:
        try:
            place = _place(url)
        except ValueError:
            return False
        # Parsers and servers disagree on what these mean, so they could lead elsewhere.
        path = unquote(unquote(place.path))
        if not _PLAIN.fullmatch(url) or "@" in urlsplit(url).netloc or re.search(r"/\.\.|\\", path):
            return False
        return any(
            (place.scheme, place.port) == (entry.scheme, entry.port)
            and place.path.startswith(entry.path)
            and (
                place.host.endswith(entry.host[1:])
                if entry.host.startswith("*.")
                else place.host == entry.host
            )
            for entry in self._entries
        )
