"""`proxy login` and `proxy logout`: an operator's OAuth login at one MCP server."""

import asyncio
import os
import threading
import webbrowser
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import httpx2
from mcp.client.oauth import Challenge, OAuthError, authorize_in_browser

from proxy.config.mcp import McpSettings
from proxy.core.errors import ConfigError
from proxy.mcp.connection import Connection
from proxy.mcp.oauth import authorization, explain
from proxy.mcp.oauth.logins import Logins
from proxy.mcp.tools import Server

_PROMPT = """Open this address in a browser to log in to {label}:

  {url}

If that browser is on another machine, it will end at a page that does not load.
Paste that page's address here."""


async def run(settings: McpSettings, options: Namespace) -> int:
    server = _find(settings, options.server)
    try:
        if options.command == "logout":
            return await _log_out(server)
        await _log_in(server, options.browser)
    except OAuthError as error:
        raise ConfigError(f"{server.label}: {explain(error, server.label)}") from None
    return await _try(server)


def _find(settings: McpSettings, label: str) -> Server:
    if label not in settings.servers:
        known = ", ".join(settings.servers) or "none"
        raise ConfigError(f"no enabled MCP server is labelled {label!r}; there are: {known}")
    server = Server(label, settings.servers[label])
    if server.settings.url is None:
        raise ConfigError(f"{label} is a local command, and only a server with a url has a login")
    if (oauth := server.settings.oauth) is None:
        raise ConfigError(f"set oauth = true under [mcp.servers.{label}] first")
    if not oauth.needs_login:
        raise ConfigError(f"{label} needs no login with its grant, {oauth.grant}; try proxy check")
    return server


async def _log_in(server: Server, browser: bool) -> None:
    oauth = server.settings.oauth
    assert oauth
    auth = await authorization(server)
    if oauth.client_id and not oauth.issuer:  # It has no secret, so any issuer may be told its id.
        auth = await authorization(server, (await auth.discover()).authorization_server.issuer)
    challenge = None
    if scopes := await (await Logins.open(oauth.token_file)).take_wanted(auth):
        print(f"The server has asked for more scopes: {scopes!a}")
        params = {"error": "insufficient_scope", "scope": scopes}
        challenge = Challenge(server_url=auth.server_url, params=params)
    await authorize_in_browser(auth, challenge, open_url=partial(_guide, server.label, browser))
    print(f"Logged in. The tokens are in {oauth.token_file}.")
    if (tokens := await auth.get_tokens()) and tokens.expires_at and not tokens.refresh_token:
        minutes = (tokens.expires_at - tokens.issued_at) / 60
        print(f"No refresh token was issued, so the login ends in {minutes:.0f} minutes.")


async def _guide(label: str, browser: bool, start: str) -> None:
    """`start` is on the SDK's listener. This is cancelled when the answer has reached that."""
    async with httpx2.AsyncClient(trust_env=False) as listener:
        url = (await listener.get(start)).headers["location"]
        print(_PROMPT.format(label=label, url=url), flush=True)
        if browser:  # Some do not return until they are closed.
            threading.Thread(target=webbrowser.open, args=(start,), daemon=True).start()
        async for line in _typed():
            with suppress(ValueError, httpx2.InvalidURL, httpx2.HTTPError):
                pasted = urlsplit(line if "://" in line else f"http://{line}")
                here = urlsplit(start)._replace(path=pasted.path, query=pasted.query)
                if (await listener.get(here.geturl())).is_success:
                    return
            print("That is not this login's last address, which has code= and state=.", flush=True)


async def _typed() -> AsyncIterator[str]:
    """The lines of standard input, read so that waiting for one never delays the exit."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[bytes](1)

    def read() -> None:
        with suppress(Exception), open(os.dup(0), "rb", buffering=0) as typed:
            while line := typed.readline(2**16):
                asyncio.run_coroutine_threadsafe(lines.put(line), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while True:
        if line := (await lines.get()).decode("utf-8-sig", "replace").strip().strip("'\"<>"):
            yield line


async def _try(server: Server) -> int:
    connection = Connection(server)
    await connection.tried.wait()
    error = connection.error
    connection.close()
    await connection.task
    if error:
        print(f"But {server.label} does not list its tools: {error}")
        return 1
    print(f"{server.label} lists {len(connection.tools)} tools. A running proxy needs no restart.")
    return 0


async def _log_out(server: Server) -> int:
    auth = await authorization(server)
    had = await auth.get_tokens()
    if await auth.delete_tokens():
        print("Logged out. The tokens are deleted and revoked.")
    elif had:
        print("Logged out. The tokens are deleted, but their issuer did not revoke them.")
    else:
        print(f"There was no login for {server.label}.")
    return 0
