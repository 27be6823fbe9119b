"""What a request allows a web tool: so many uses, and some domains.

An MCP server knows nothing of these, so they are applied around its calls. The model reads no page
that the request excludes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated
from urllib.parse import unquote, urlsplit

from msgspec import Meta, Struct

from proxy.api.body import convert, invalid
from proxy.api.web.hits import hits
from proxy.core.errors import Forbidden
from proxy.core.request import Json
from proxy.core.stream import NextTool, ToolResult, ToolRun

USED_UP = "This tool has been used as often as the request allows"
EXCLUDED = "The request does not allow this address"
_Domains = Annotated[list[Annotated[str, Meta(max_length=512)]], Meta(max_length=200)]
_UNAPPLIED = "user_location", "search_content_types", "max_content_tokens"


class _Filters(Struct):
    allowed_domains: _Domains | None = None
    blocked_domains: _Domains | None = None


class _Options(_Filters):
    filters: _Filters | None = None
    max_uses: Annotated[int, Meta(ge=0)] | None = None


@dataclass(frozen=True, slots=True)
class _Place:
    host: str
    path: str

    def holds(self, other: "_Place") -> bool:
        """A domain holds its subdomains, and a path all that is under it."""
        return f".{other.host}".endswith(f".{self.host}") and other.path.startswith(self.path)


class Limits:
    def __init__(self, tool: Json, path: str, warnings: list[str]) -> None:
        wire = convert(tool, _Options, path)
        filters, path = (wire.filters, f"{path}.filters") if wire.filters else (wire, path)
        self._allowed = _places(filters.allowed_domains, f"{path}.allowed_domains")
        self._blocked = _places(filters.blocked_domains, f"{path}.blocked_domains")
        self._left = wire.max_uses
        names = [key for key in _UNAPPLIED if tool.get(key)]
        if tool.get("external_web_access") is False:
            names.append("external_web_access")
        if names:
            warnings.append(f"tools: an MCP server stands in, and is not told {', '.join(names)}")

    async def run(self, run: ToolRun, call_next: NextTool, urls: Sequence[str]) -> ToolResult:
        """`urls` are the pages that the call opens. Without any, it is a search."""
        if not all(map(self._allows, urls)):
            raise Forbidden(EXCLUDED)
        if self._left is not None:
            if self._left == 0:
                raise Forbidden(USED_UP)
            self._left -= 1
        result = await call_next(run)
        if urls or result.is_error or not (self._allowed or self._blocked):
            return result
        return replace(result, text=self._sifted(result.text))

    def _sifted(self, text: str) -> str:
        """What belongs to no page goes too, since it may sum up the excluded ones."""
        kept = [hit.text for hit in hits(text) if self._allows(hit.url)]
        places = ", ".join(f"{x.host}{x.path}".rstrip("/") for x in self._allowed[:20])
        rule = f"Only results from {places} are shown" if places else "Some domains are blocked"
        return "\n\n".join([*kept, f"[{rule}. {len(kept)} of the results passed.]"])

    def _allows(self, url: str) -> bool:
        if not (self._allowed or self._blocked):
            return True
        if (place := _place(url)) is None or any(x.holds(place) for x in self._blocked):
            return False
        return not self._allowed or any(x.holds(place) for x in self._allowed)


def _places(domains: list[str] | None, path: str) -> list[_Place]:
    places = []
    for domain in domains or ():
        if (place := _place(domain.strip().removeprefix("*.").removesuffix("*"))) is None:
            raise invalid(path, f"{domain[:80]!r} is not a domain, such as example.com.")
        places.append(place)
    return places


def _place(url: str) -> _Place | None:
    """None for an address that a server might read as another place."""
    try:
        parts = urlsplit(url if "://" in url[:12] else f"//{url}")
        host = (parts.hostname or "").rstrip(".").encode("idna").decode()
    except ValueError:
        return None
    steps = [step for step in unquote(parts.path).split("/") if step not in ("", ".")]
    if "\\" in url or ".." in steps or "*" in steps or not re.fullmatch(r"[\w.:-]+", host):
        return None
    return _Place(host, "/".join(["", *steps, ""]))
