"""HTTP towards one worker: JSON documents and server-sent events.

Every failure is a `ProxyError`. Only connecting has a deadline; the others are the caller's. No
redirect is followed, no cookie kept, and the environment's proxy settings are not read.

aiohttp is imported late: it takes 7 MB that gRPC workers do not need.
"""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from proxy.config.connection import VERSIONED
from proxy.core.encoding import encoded
from proxy.core.errors import ProxyError, Unavailable, WorkerFailed
from proxy.workers.transport.endpoint import MAX_MESSAGE, Endpoint, NoSuchRoute, cause

if TYPE_CHECKING:
    import aiohttp

_LINE_END = re.compile(rb"\r\n?")
# uvicorn, which most engines run on, closes an idle connection after 5 s.
_KEEP_ALIVE = 4
_LINGER = 0.05
_WATCHED = 32
_FLOOD = 32 * 1024
"""A stream that gathers this many bytes rests no more: a full buffer would hold its worker back."""


class HttpTransport:
    dropped = None  # Its connections come and go while a worker lives.

    def __init__(self, endpoint: Endpoint) -> None:
        import aiohttp

        self.endpoint = endpoint
        self._options: dict[str, Any] = {"allow_redirects": False}
        self._base = f"{'https' if endpoint.tls else 'http'}://{endpoint.target}{endpoint.path}"
        self._versioned = bool(VERSIONED.search(endpoint.path))
        connector: aiohttp.BaseConnector
        if endpoint.socket:
            connector = aiohttp.UnixConnector(
                endpoint.socket, limit=0, keepalive_timeout=_KEEP_ALIVE
            )
        else:
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE)
        self._links = _watch(connector)
        if endpoint.tls:
            self._options |= {"ssl": endpoint.tls_context(), "server_hostname": endpoint.host}
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers={
                "host": endpoint.authority,
                "content-type": "application/json",
                # A compressing gateway holds events back.
                "accept-encoding": "identity",
                **endpoint.headers,
            },
            timeout=aiohttp.ClientTimeout(connect=endpoint.connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    @property
    def connected(self) -> bool:
        """Whether a connection that has served is still open."""
        while self._links and self._links[-1].is_closing():
            self._links.pop()
        return bool(self._links)

    async def get(self, *paths: str) -> Any:
        """The JSON document at the first of `paths` that exists, or None if it is not JSON."""
        for path in paths[:-1]:
            with suppress(NoSuchRoute):
                return await self.get(path)
        async with await self._send("GET", paths[-1], None, {}) as response:
            return _parse(await _body(response))

    async def post(self, path: str, body: object) -> Any:
        async with await self._send("POST", path, msgspec.json.encode(body), {}) as response:
            return _parse(await _body(response))

    async def fetch(
        self, method: str, path: str, data: bytes | None, headers: Mapping[str, str]
    ) -> bytes:
        """The body of the answer, unread."""
        async with await self._send(method, path, data, headers) as response:
            return await _body(response)

    async def stream(
        self,
        path: str,
        body: object,
        headers: Mapping[str, str],
        framing: type[Events] | None = None,
    ) -> Events:
        """Post `body` as JSON, and return once the worker has accepted it."""
        response = await self._send("POST", path, await encoded(body), headers)
        return (framing or Events)(self, response)

    def failure(self, document: Any, status: int | None = None) -> ProxyError:
        """The error that a body or an event reports, in any engine's shape."""
        if isinstance(document, list) and document:
            document = document[0]
        error = document.get("error", document) if isinstance(document, dict) else document
        if isinstance(error, dict):
            code = error.get("code") or error.get("status_code")
            status = status or (code if isinstance(code, int) else None)
            # llama.cpp has the counts of an overflow beside its message.
            counts = [f" {k}={error[k]}" for k in ("n_prompt_tokens", "n_ctx") if k in error]
            error = "".join([str(error.get("message") or error.get("detail") or ""), *counts])
        return self.endpoint.error(status or 500, str(error or ""))

    async def aclose(self) -> None:
        await self._session.close()

    async def _send(
        self, method: str, path: str, data: bytes | None, headers: Mapping[str, str]
    ) -> aiohttp.ClientResponse:
        import aiohttp

        url = self._base + (path.removeprefix("/v1") if self._versioned else path)
        send = partial(
            self._session.request, method, url, data=data, headers=headers, **self._options
        )
        try:
            try:
                response = await send()
            except aiohttp.ClientConnectorError:
                raise
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                # A server may close an idle connection just as a request is written to it.
                response = await send()
        except _faults() as error:
            raise Unavailable(f"The worker cannot be reached: {_cause(error)}") from None
        if response.status < 300:
            return response
        async with response:
            if response.status < 400:
                raise WorkerFailed("The worker answered with a redirect; configure its final URL.")
            body = await _body(response)
        raise self.failure(_parse(body) or body.decode(errors="replace"), response.status)


class Events:
    """The `data` of each server-sent event in one response."""

    __slots__ = ("_after_cr", "_flooded", "_partial", "_ready", "_response", "_transport")

    def __init__(self, transport: HttpTransport, response: aiohttp.ClientResponse) -> None:
        self._transport = transport
        self._response = response
        self._ready: deque[bytes] = deque()
        self._partial = bytearray()
        self._after_cr = self._flooded = False

    @property
    def waiting(self) -> bool:
        """Whether `read` would return at once."""
        return bool(self._ready)

    async def read(self) -> bytes | None:
        """The next event, or None at the end of the body. An error field raises."""
        while not self._ready:
            try:
                data = await self._response.content.readany()
            except _faults() as error:
                raise WorkerFailed(f"The worker's stream broke: {_cause(error)}") from None
            if data:
                self._flooded = self._flooded or len(data) > _FLOOD
                self._split(data)
            elif self._partial:
                # The last event may lack its blank line, or be a plain JSON error under a 200.
                rest, self._partial = bytes(self._partial), bytearray()
                if isinstance(document := _parse(rest), dict):
                    raise self._transport.failure(
                        document if "error" in document else "it did not stream its answer"
                    )
                self._add(rest)
            else:
                return None
        event = self._ready.popleft()
        if event.startswith(b"error:"):
            raise self._transport.failure(_parse(event[6:]) or event[6:].decode(errors="replace"))
        return event

    async def peek(self) -> bytes | None:
        """What `read` will return next."""
        if (event := await self.read()) is not None:
            self._ready.appendleft(event)
        return event

    async def rest(self, seconds: float) -> None:
        if self._flooded:
            return
        with suppress(*_faults()):  # The next read meets a fault again.
            async with asyncio.timeout(seconds):
                await self._response.content.wait_eof()

    async def drain(self) -> None:
        """After the last event, let the body end, so that its connection can serve again."""
        if not self._response.content.is_eof():
            with suppress(*_faults()):
                async with asyncio.timeout(_LINGER):
                    while await self._response.content.readany():
                        pass
        self.cancel()

    def cancel(self) -> None:
        """Drop the connection, which is what frees the worker, unless the body has ended."""
        self._response.close()

    def _split(self, data: bytes) -> None:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        if b"\r" in data:
            data = _LINE_END.sub(b"\n", data)
        if searched := len(self._partial):
            self._partial += data
            if len(self._partial) > MAX_MESSAGE:
                raise WorkerFailed(f"The worker sent an event over {MAX_MESSAGE >> 20} MiB.")
            if self._partial.find(b"\n\n", searched - 1) < 0:
                return
            data = bytes(self._partial)
            self._partial.clear()
        *blocks, rest = data.split(b"\n\n")
        self._partial += rest
        for block in blocks:
            self._add(block)

    def _add(self, block: bytes) -> None:
        if block.startswith(b"data: ") and b"\n" not in block:
            event = block[6:]
        else:
            lines = block.split(b"\n")
            data = (line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:"))
            # llama.cpp has sent errors in a field of their own.
            event = next((line for line in lines if line.startswith(b"error:")), b"\n".join(data))
        if event:
            self._ready.append(event)


class Lines(Events):
    """Each line of a response in newline-delimited JSON."""

    __slots__ = ()

    def _split(self, data: bytes) -> None:
        super()._split(data.replace(b"\n", b"\n\n"))

    def _add(self, block: bytes) -> None:
        if block.strip():
            self._ready.append(block)


def _watch(connector: Any) -> deque[asyncio.Transport]:
    """The connections that `connector` last gave out, kept current."""
    links: deque[asyncio.Transport] = deque(maxlen=_WATCHED)
    connect = connector.connect

    async def watched(*arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        connection: aiohttp.connector.Connection = await connect(*arguments, **options)
        if (link := connection.transport) and link not in links:
            links.append(link)
        return connection

    connector.connect = watched
    return links


async def _body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    try:
        while data := await response.content.readany():
            body += data
            if len(body) > MAX_MESSAGE:
                raise WorkerFailed(f"The worker sent a body over {MAX_MESSAGE >> 20} MiB.")
    except _faults() as error:
        raise WorkerFailed(f"The worker's answer broke off: {_cause(error)}") from None
    return bytes(body)


def _parse(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return None


def _faults() -> tuple[type[Exception], ...]:
    import aiohttp

    # aiohttp raises RuntimeError at whoever still uses a session that was closed.
    return aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, RuntimeError


def _cause(error: Exception) -> str:
    import aiohttp

    if isinstance(error, aiohttp.ClientResponseError):
        return "it does not answer in HTTP; check the URL's scheme"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        error = error.certificate_error
    elif isinstance(error, aiohttp.ClientConnectorError):
        error = error.os_error
    return cause(error if isinstance(error, OSError) else OSError())
