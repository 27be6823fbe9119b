"""Where a request's own `server_url` may point.

An entry fixes the scheme, the host and the port, and allows its path and all below it. A host
written `*.example.com` allows every subdomain.
"""

import re
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

LEADS_OUTSIDE = "it leads to a URL outside mcp.allowed_urls"
_PLAIN = re.compile(r"[!-\[\]-~]+")  # Printable ASCII with no space or backslash.


def _place(url: str) -> tuple[tuple[str, int | None], str, str]:
    """The scheme with its port, the host, and the path."""
    parts = urlsplit(url)
    port = {"http": 80, "https": 443}.get(parts.scheme) if parts.port is None else parts.port
    return (parts.scheme, port), parts.hostname or "", parts.path.rstrip("/") + "/"


class Allowlist:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [_place(entry) for entry in entries]

    def allows(self, url: str) -> bool:
        try:
            door, host, path = _place(url)
        except ValueError:
            return False
        # Parsers and servers disagree on what these mean, so they could lead elsewhere.
        climbs = re.search(r"/\.\.|\\", unquote(unquote(path)))
        if not _PLAIN.fullmatch(url) or "@" in urlsplit(url).netloc or climbs:
            return False
        return any(
            door == its_door
            and path.startswith(folder)
            and (host.endswith(name[1:]) if name.startswith("*.") else host == name)
            for its_door, name, folder in self._entries
        )
