"""The three ways to reach a server. Importing this takes seconds."""

import asyncio
import importlib
import logging
import os
import shutil
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

import httpx2
import structlog
from mcp.client.sse import sse_client
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import streamable_http_client

from proxy.mcp import framing
from proxy.mcp.allowlist import LEADS_OUTSIDE
from proxy.mcp.child import run_child
from proxy.mcp.intake import Intake
from proxy.mcp.tools import LinkFailed, Server

if TYPE_CHECKING:
    from proxy.mcp.oauth import Access

log = structlog.get_logger(__name__)

# These log whole messages and URLs, which hold arguments and secrets. We report failures ourselves.
for _name in ("mcp.client", "mcp.shared", "client", "httpx2", "httpcore2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)

Streams: TypeAlias = tuple[Any, Any]

_MAX_LINE_CHARS = 500
TLS = httpx2.create_ssl_context()  # Slow to build, so it is shared.

# The SDK's default has little more than HOME and PATH. Servers need these to reach the network.
_INHERITED = {
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "LANG", "LC_ALL", "TMPDIR", "TZ"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
}


class Transport:
    """One attempt to reach a server."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._settings = server.settings
        self._access: Access | None = None
        self.label = server.label
        self.intake = Intake()
        self.clue = ""
        """What the SDK's errors leave out: the last HTTP failure or the last line on stderr."""

    async def authorize(self) -> None:
        """Call it first. From then on, the requests to a server with OAuth carry a token."""
        if self._settings.oauth:
            oauth = await asyncio.to_thread(importlib.import_module, "proxy.mcp.oauth")
            self._access = await oauth.Access.open(self._server)

    @asynccontextmanager
    async def stdio(self) -> AsyncIterator[Streams]:
        command = [self._executable(), *self._settings.args]
        inherited = {k: v for k, v in os.environ.items() if k.upper() in _INHERITED}
        env = get_default_environment() | inherited | self._settings.env
        reader, writer = os.pipe()
        threading.Thread(target=self._log_stderr, args=(reader,), daemon=True).start()
        with os.fdopen(writer, "w") as stderr:
            async with run_child(command, env, self._settings.cwd, stderr, self.intake) as streams:
                yield streams

    @asynccontextmanager
    async def http(self) -> AsyncIterator[Streams]:
        async with (
            self._client() as client,
            streamable_http_client(
                str(self._settings.url),
                http_client=client,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def sse(self) -> AbstractAsyncContextManager[Streams]:
        return sse_client(
            str(self._settings.url),
            httpx_client_factory=lambda headers=None, timeout=None, auth=None: self._client(),
        )

    def denial(self, error: BaseException) -> str | None:
        """What the operator should know, if the error is one of OAuth."""
        return self._access.denial(error) if self._access else None

    def mask_tokens(self, text: str) -> str:
        return self._access.mask(text) if self._access else text

    def redact(self, text: str) -> str:
        """Mask the configured values that may be secrets, in a server's own words."""
        settings, text = self._settings, self.mask_tokens(text)
        values = [*settings.env.values(), *settings.headers.values()]
        values += [value for _, value in self._server.headers]
        values += [argument for argument in settings.args if not os.path.exists(argument)]
        for word in " ".join(values).replace("=", " ").split():
            if len(word) >= 8 and not word.startswith("--"):
                text = text.replace(word, "***")
        return text

    def _executable(self) -> str:
        command, folder = os.path.expanduser(str(self._settings.command)), self._settings.cwd
        if not folder.is_dir():
            raise LinkFailed(f"its working folder {folder} does not exist")
        path = self._settings.env.get("PATH", os.environ.get("PATH", os.defpath))
        path += os.pathsep + os.path.dirname(sys.executable)
        found = shutil.which(folder / command if os.path.dirname(command) else command, path=path)
        if found is None:
            program = self.redact(command.split(" ")[0])
            advice = "arguments belong in args" if " " in command else "install it or give its path"
            raise LinkFailed(f"the command {program} was not found; {advice}")
        return os.path.abspath(found)

    def _log_stderr(self, descriptor: int) -> None:
        with open(descriptor, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(_MAX_LINE_CHARS):
                if line := self.redact(line.strip()):
                    self.clue = line
                    log.debug("mcp server wrote", server=self.label, line=line)

    def _client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers=self._settings.headers | dict(self._server.headers),
            # Each operation has its own deadline, and an idle event stream is no fault.
            timeout=httpx2.Timeout(self._settings.connect_timeout, read=None, pool=None),
            # Servers often close an idle connection at 5 s, and a call must not race that.
            limits=httpx2.Limits(
                max_connections=512, max_keepalive_connections=16, keepalive_expiry=2
            ),
            verify=TLS,
            auth=self._access.auth if self._access else None,
            event_hooks={"request": [self._check], "response": [self._note]},
        )

    async def _check(self, request: httpx2.Request) -> None:
        """Runs before every request, so it also sees an SSE server's endpoint."""
        allowlist = self._server.allowlist
        if allowlist and not allowlist.allows(str(request.url)):
            self.clue = LEADS_OUTSIDE
            raise httpx2.RequestError(self.clue, request=request)
        if self._access:
            self._access.note(request)

    async def _note(self, response: httpx2.Response) -> None:
        self.clue = "" if response.is_success else f"HTTP {response.status_code}"
        challenge = response.headers.get("www-authenticate", "")
        if "resource_metadata" in challenge and not (self._access or self._server.caller):
            self.clue += "; it takes OAuth, so give it a token in headers, or set oauth = true"
        if response.has_redirect_location:  # The SDK itself drops those to another origin.
            await self._check(
                httpx2.Request("GET", response.url.join(response.headers["location"]))
            )
        response.stream = _Admitted(response, self.intake)


class _Admitted(httpx2.AsyncByteStream):
    """A response's body as the SDK may read it: decompressed, and through the intake."""

    def __init__(self, response: httpx2.Response, intake: Intake) -> None:
        self._sent = httpx2.Response(200, headers=response.headers, stream=response.stream)
        self._intake = intake
        response.headers.pop("content-encoding", None)

    def __aiter__(self) -> AsyncGenerator[bytes]:
        streams = self._sent.headers.get("content-type", "").lower().startswith("text/event-stream")
        return (framing.events if streams else framing.body)(self._sent.aiter_bytes(), self._intake)

    async def aclose(self) -> None:
        await self._sent.aclose()
