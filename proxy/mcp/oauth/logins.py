"""The file of logins, which `proxy login` and every serving process share."""

import asyncio
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from mcp.client.oauth import AuthContext, FileOAuthStore, OAuthError, StoreKey, UserAuth

_WANTED_SECONDS = 30 * 24 * 3600
_MAX_WANTED = 100


class Logins(FileOAuthStore):
    """Beside the SDK's tokens it keeps the scopes that a server has missed, for the next login."""

    @classmethod
    async def open(cls, file: Path) -> Self:
        try:
            await asyncio.to_thread(_keep_private, file)
        except OSError as error:
            raise OAuthError(f"{file} cannot hold the tokens: {error.strerror}") from None
        return cls(file.parent, encryption_key=None)

    async def want(self, auth: UserAuth, scopes: Iterable[str]) -> None:
        before = await self.get(key := _wanted(auth))
        after = " ".join(sorted({*(before or "").split(), *scopes})[:_MAX_WANTED])
        if after and after != before:
            await self.compare_and_set(key, before, after, _WANTED_SECONDS)

    async def take_wanted(self, auth: UserAuth) -> str | None:
        """Once only, so that a scope that cannot be had does not spoil every later login."""
        if scopes := await self.get(key := _wanted(auth)):
            await self.compare_and_set(key, scopes, None, None)
        return scopes


def _wanted(auth: UserAuth) -> StoreKey:
    context = AuthContext(server_url=auth.server_url, user_id=auth.user_id, account=auth.account)
    return StoreKey(kind="wanted_scopes", context=context)


def _keep_private(file: Path) -> None:
    """The SDK makes a private file, but takes one that was copied or mounted as it is."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not os.access(file.parent, os.W_OK):
        raise PermissionError(0, "its folder is read-only, and a refresh must write to it")
    if not file.exists():
        return
    if (found := file.stat()).st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user; log in as the proxy's user")
    if found.st_mode & 0o777 != 0o600:
        file.chmod(0o600)
