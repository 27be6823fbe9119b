import aiohttp
import pytest

from proxy.core.errors import ConfigError
from tests.harness import ASK, certified, stack

CHAT = "/v1/chat/completions"
BODY = {"model": "m", "messages": ASK}


async def status(proxy, headers, path=CHAT):
    async with proxy.http.post(path, json=BODY | {"max_tokens": 9}, headers=headers) as reply:
        return reply.status


def guarded(model, **server):
    return stack(model, respond=lambda _: "Noon.", server=server)


async def test_keys_from_the_configuration_and_from_a_file(model, tmp_path):
    file = tmp_path / "keys"
    file.write_bytes(b"\xef\xbb\xbfsecond\r\n# a comment\r\n\r\nthird\r\n")
    async with guarded(model, api_keys=["first"], api_key_files=[str(file)]) as proxy:
        for headers in (
            {"authorization": "Bearer first"},
            {"authorization": "bearer second"},
            {"x-api-key": "third"},
        ):
            assert await status(proxy, headers) == 200
        for headers in {}, {"authorization": "Bearer firs"}, {"x-api-key": "# a comment"}:
            for path in CHAT, "/v1/messages", "/v1/responses", "/v1/completions":
                assert await status(proxy, headers, path) == 401
        for path, expected in ("/v1/models", 401), ("/health", 200), ("/ready", 200):
            async with proxy.http.get(path) as reply:
                assert reply.status == expected


async def test_an_empty_key_never_opens_the_door(model, tmp_path):
    (tmp_path / "keys").write_text("\n")
    for server in {"api_key_files": [str(tmp_path / "keys")]}, {"api_keys": [""]}:
        with pytest.raises(ConfigError, match=r"server\.api_key"):
            async with guarded(model, **server):
                pass


async def test_a_web_page_cannot_drive_a_local_proxy(model):
    async with guarded(model) as proxy:
        assert await status(proxy, {"content-type": "text/plain"}) == 415
        assert await status(proxy, {"origin": "https://page.example"}) == 403
        assert await status(proxy, {"origin": "null"}) == 403
        assert await status(proxy, {"host": "page.example:8080"}) == 403
        assert await status(proxy, {"host": "localhost.page.example"}) == 403
        assert proxy.worker.requests == []
        for host in "localhost:8080", "[::1]:8080", "127.0.0.1":
            assert await status(proxy, {"host": host}) == 200


async def test_an_origin_and_a_host_can_be_allowed(model):
    origin = "https://app.example"
    async with guarded(model, cors_origins=[origin], allowed_hosts=["llm.example"]) as proxy:
        ask = {"origin": origin, "access-control-request-method": "POST"}
        async with proxy.http.options(CHAT, headers=ask) as preflight:
            assert preflight.headers["access-control-allow-origin"] == origin
        assert await status(proxy, {"origin": origin, "host": "LLM.example:443"}) == 200
        assert await status(proxy, {"origin": "https://page.example"}) == 403


@pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])
async def test_tls(model, tmp_path, http):
    files, context = certified(tmp_path)
    async with guarded(model, **files, http=http) as proxy:
        assert proxy.url.startswith("https://")
        async with proxy.http.post(CHAT, json=BODY, ssl=context) as reply:
            assert (await reply.json())["choices"][0]["message"]["content"] == "Noon."
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await proxy.http.get("/health")
