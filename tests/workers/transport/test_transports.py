"""Reaching a worker: TLS, keys, sockets, addresses, and servers that misbehave."""

import asyncio
import json
import ssl
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager

import grpc
import pytest
import trustme
from aiohttp import web

from proxy.config.connection import ConnectionSettings
from proxy.core.errors import InvalidRequest, Unavailable, WorkerFailed
from proxy.core.request import Grammar
from proxy.testing import Reply, ScriptedWorker
from proxy.workers.transport.endpoint import Endpoint
from proxy.workers.transport.http import HttpTransport
from tests.workers.engines.http_servers import HttpScript, VllmHttp
from tests.workers.engines.jobs import job, run

both = pytest.mark.parametrize("kind", ["grpc", "http"])
PLAIN = {"grpc": ScriptedWorker, "http": VllmHttp}


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pki"), trustme.CA()
    client = authority.issue_cert("proxy.test")
    files = {
        "ca_file": authority.cert_pem,
        "cert_file": client.cert_chain_pems[0],
        "key_file": client.private_key_pem,
        "both": client.private_key_and_cert_chain_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return authority, {name: folder / name for name in files}


def secured(kind, folder, authority, name, mutual=False):
    identity = authority.issue_cert(name)

    class Grpc(ScriptedWorker):
        scheme = "grpcs"

        def bind(self, server):
            pair = (identity.private_key_pem.bytes(), identity.cert_chain_pems[0].bytes())
            credentials = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), mutual)
            self.port = server.add_secure_port("127.0.0.1:0", credentials)

    class Http(VllmHttp):
        scheme = "https"

        def site(self):
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            identity.configure_cert(context)
            authority.configure_trust(context)
            context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
            return web.TCPSite(self.runner, "127.0.0.1", 0, ssl_context=context)

    return {"grpc": Grpc, "http": Http}[kind](folder, respond=lambda _: "ok")


async def answers(adapter):
    return (await run(adapter, job())).ids[:2] == list(b"ok")


@both
async def test_tls_needs_a_trusted_certificate(kind, folder, pki, reach):
    authority, files = pki
    async with secured(kind, folder, authority, "127.0.0.1") as worker:
        assert await answers(await reach(worker.url, connection={"ca_file": files["ca_file"]}))
        with pytest.raises(Unavailable, match=r"(?i)certificate"):
            await reach(worker.url)


@both
async def test_a_resolved_address_keeps_the_name_for_tls(kind, folder, pki, reach):
    authority, files = pki
    trust = {"ca_file": files["ca_file"]}
    async with secured(kind, folder, authority, "worker.test") as worker:
        named = worker.url.replace("127.0.0.1", "worker.test")
        assert await answers(await reach(named, "127.0.0.1", connection=trust))
        if kind == "http":
            assert worker.requests[0].headers["host"] == f"worker.test:{worker.port}"
        with pytest.raises(Unavailable):
            await reach(named.replace("worker.", "other."), "127.0.0.1", connection=trust)


@both
async def test_mutual_tls(kind, folder, pki, reach):
    authority, files = pki
    trust = {"ca_file": files["ca_file"]}
    apart = {"cert_file": files["cert_file"], "key_file": files["key_file"]}
    async with secured(kind, folder, authority, "127.0.0.1", mutual=True) as worker:
        assert await answers(await reach(worker.url, connection=trust | apart))
        together = trust | {"cert_file": files["both"]}
        assert await answers(await reach(worker.url, connection=together))
        with pytest.raises(Unavailable):
            await reach(worker.url, connection=trust)


@both
async def test_unix_sockets(kind, folder, reach):
    class Local(PLAIN[kind]):
        def bind(self, server):
            server.add_insecure_port(f"unix:{path}")

        def site(self):
            return web.UnixSite(self.runner, path)

    # A socket's path is limited to about 100 bytes, which pytest's folders can exceed.
    with tempfile.TemporaryDirectory() as short:
        path = f"{short}/Worker.sock"
        async with Local(folder, "ok"):
            assert await answers(await reach(f"{kind}+unix://{path}"))


@both
async def test_the_key_is_sent_and_never_repeated(kind, folder, reach):
    replies = Reply(refuse=401, message="bad key sk-se..."), Reply(refuse=400, message="sk-secret?")
    async with PLAIN[kind](folder, *replies) as worker:
        adapter = await reach(worker.url, connection={"api_key": "sk-secret\n"})
        for error, words in [(WorkerFailed, "connection.api_key"), (InvalidRequest, "refused")]:
            with pytest.raises(error, match=words) as caught:
                await run(adapter, job())
            assert "sk-se" not in caught.value.message
        assert worker.requests[0].headers["authorization"] == "Bearer sk-secret"


@both
async def test_the_environments_proxy_is_not_used(kind, folder, reach, monkeypatch):
    async with HttpScript(folder) as gateway, PLAIN[kind](folder, "ok") as worker:
        for name in ("http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, gateway.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert await answers(await reach(worker.url))
        assert not gateway.peers


@both
async def test_messages_may_be_large(kind, folder, reach):
    tag = Grammar("structural_tag", json.dumps("x" * 5_000_000))
    async with PLAIN[kind](folder, "ok", Reply(refuse=400, message="y" * 50_000)) as worker:
        adapter = await reach(worker.url)
        await run(adapter, job(grammar=tag))
        assert worker.requests[0].grammar == tag
        with pytest.raises(InvalidRequest) as caught:
            await run(adapter, job())
        assert 500 < len(caught.value.message) < 1100


@both
async def test_the_wrong_scheme_is_an_error(kind, folder, reach):
    other = {"grpc": "http", "http": "grpc"}[kind]
    async with PLAIN[kind](folder) as worker:
        with pytest.raises(Unavailable):
            await reach(worker.url.replace(kind, other))


@pytest.mark.parametrize("scheme", ["grpc", "https"])
async def test_connecting_has_a_deadline(scheme, reach):
    """The server accepts, and never begins its handshake."""
    held = []
    async with await asyncio.start_server(lambda _, w: held.append(w), "127.0.0.1", 0) as server:
        url = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(Unavailable):
            await reach(url, pool={"connect_timeout": 0.1})
        for writer in held:
            writer.close()


async def test_one_channel_carries_over_a_thousand_streams(folder, reach):
    reply = Reply("ok", hold_at=1)
    async with ScriptedWorker(folder, respond=lambda _: reply) as worker:
        adapter = await reach(worker.url)
        runs = asyncio.gather(*(answers(adapter) for _ in range(1100)))
        await worker.received(1100)
        reply.release()
        assert all(await runs)


async def test_finished_requests_share_a_connection(folder, reach):
    async with VllmHttp(folder, respond=lambda _: "ok") as worker:
        adapter = await reach(worker.url)
        for _ in range(10):
            assert await answers(adapter)
        # On a loaded machine a body's end may come too late for its connection to be kept.
        assert len(worker.peers) < 5


@asynccontextmanager
async def serving(folder, handler, path=""):
    class Server(HttpScript):
        def routes(self):
            return [web.route("*", "/{path:.*}", handler)]

    async with Server(folder) as server:
        transport = HttpTransport(Endpoint(server.url + path, ConnectionSettings()))
        try:
            yield transport
        finally:
            await transport.aclose()


async def test_a_request_that_meets_a_closing_connection_is_sent_again_once(folder):
    closes = [False, True, False, True, True]

    async def handler(http):
        if closes.pop(0):
            http.transport.close()
        return web.Response(text="data: ok\n\n")

    async with serving(folder, handler) as transport:
        for _ in range(2):
            events = await transport.stream("/", {}, {})
            assert await events.read() == b"ok"
            await events.drain()
        with pytest.raises(Unavailable):
            await transport.stream("/", {}, {})
    assert closes == []


async def events_of(folder, *pieces):
    async def handler(http):
        response = web.StreamResponse()
        await response.prepare(http)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(0.001)
        return response

    async with serving(folder, handler) as transport:
        events, found = await transport.stream("/", {}, {}), []
        while (event := await events.read()) is not None:
            found.append(event)
        return found


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 5, 1000])
async def test_events_are_read_however_they_are_framed(folder, end, size):
    body = b": ping\n\ndata: a\n\n\nevent: x\ndata:b\ndata:  c\nid: 1\n\ndata: \n\ndata: last\n"
    body = body.replace(b"\n", end)
    pieces = (body[at : at + size] for at in range(0, len(body), size))
    assert await events_of(folder, *pieces) == [b"a", b"b\n c", b"last"]


async def test_an_event_may_be_large_but_not_endless(folder):
    megabyte = b"x" * (1 << 20)
    assert await events_of(folder, b"data: ", megabyte, megabyte, b"\n\n") == [megabyte * 2]
    with pytest.raises(WorkerFailed, match="64 MiB"):
        await events_of(folder, b"data: ", *[megabyte] * 65)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (b'error: {"code": 400, "message": "too long"}\n\n', InvalidRequest, "too long"),
        (b'{"error": {"code": 503, "message": "loading"}}', Unavailable, "loading"),
        (b'{"choices": []}', WorkerFailed, "did not stream"),
    ],
)
async def test_errors_under_status_200(folder, body, error, words):
    with pytest.raises(error, match=words):
        await events_of(folder, body)


@pytest.mark.parametrize(
    "body",
    [
        '{"error": {"message": "the reason", "code": "a_word"}}',
        '{"error": "the reason"}',
        '{"object": "error", "message": "the reason"}',
        '{"detail": "the reason"}',
        '[{"error": {"message": "the reason"}}]',
        "the reason",
    ],
)
async def test_every_shape_of_error_body_gives_its_reason(folder, body):
    async def handler(_):
        return web.Response(status=400, text=body)

    async with serving(folder, handler) as transport:
        with pytest.raises(InvalidRequest, match=r": the reason$"):
            await transport.stream("/", {}, {})


async def test_a_redirect_is_not_followed(folder):
    async with HttpScript(folder) as elsewhere:

        async def handler(_):
            return web.Response(status=307, headers={"location": f"{elsewhere.url}/v1/models"})

        async with serving(folder, handler) as transport:
            with pytest.raises(WorkerFailed, match="redirect"):
                await transport.get("/moved")
        assert not elsewhere.peers


@pytest.mark.parametrize(
    ("base", "asked"),
    [("/team/a", "/team/a/v1/models"), ("/v1beta/openai", "/v1beta/openai/models")],
)
async def test_routes_start_at_the_urls_path(folder, base, asked):
    async def handler(http):
        return web.json_response(http.path)

    async with serving(folder, handler, base) as transport:
        assert await transport.get("/v1/models") == asked


@pytest.mark.parametrize(("reader", "imported"), [("lean", False), ("grpcio", True)])
def test_grpcio_is_imported_at_the_start_only_if_it_will_read(reader, imported):
    code = f"""
import sys, proxy.server.process
from proxy.config.models import ModelSettings
from proxy.workers.engines import check_protocol
given = {{"name": "m", "workers": ["grpc://127.0.0.1:1"], "connection": {{"reader": "{reader}"}}}}
check_protocol(ModelSettings.model_validate(given))
print("grpc" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{imported}\n"
