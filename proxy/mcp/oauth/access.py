"""What one transport needs of OAuth: a token on each request, and that token kept out of sight."""

from collections import deque
from typing import Self

import httpx2
from mcp.client.oauth import OAuthError, UserAuth

from proxy.mcp.oauth.auth import authorization
from proxy.mcp.oauth.errors import explain
from proxy.mcp.tools import LinkFailed, Server

_MASKED_TOKENS = 8
_SHORTEST_TOKEN = 8


class Access:
    def __init__(self, label: str, auth: UserAuth) -> None:
        self.auth = auth
        self._label = label
        self._sent: deque[str] = deque(maxlen=_MASKED_TOKENS)

    @classmethod
    async def open(cls, server: Server) -> Self:
        try:
            return cls(server.label, await authorization(server))
        except OAuthError as error:
            raise LinkFailed(explain(error, server.label)) from None

    def note(self, request: httpx2.Request) -> None:
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if len(token) >= _SHORTEST_TOKEN and token not in self._sent:
            self._sent.append(token)

    def mask(self, text: str) -> str:
        """A server may quote a token that it was sent, in an error or a result."""
        for token in self._sent:
            text = text.replace(token, "***")
        return text

    def denial(self, error: BaseException) -> str | None:
        return self.mask(explain(error, self._label)) if isinstance(error, OAuthError) else None
