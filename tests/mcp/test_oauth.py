import asyncio
import json
import os
import re
import stat
import sys
import urllib.request
import webbrowser
from argparse import Namespace

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from proxy.cli import login
from proxy.config.mcp import McpSettings
from proxy.core.errors import ConfigError, InvalidRequest
from proxy.core.request import Caller, McpSource
from proxy.mcp import Outcome
from proxy.testing import ScriptedWorker
from tests.harness import call, clients, eventually, free_port, model_table, server
from tests.mcp.authority import SECRET, running_authority, visit
from tests.mcp.servers import offer, run, running_hub
from tests.telemetry.receiver import receiving
from tests.telemetry.test_export import TRACED

DONE = Outcome("done")
DENIED = Outcome("The proxy is not authorized to use this tool.", "unauthorized")


@pytest.fixture
async def authority():
    async with running_authority() as running:
        yield running


@pytest.fixture
def robot(authority):
    def table(**keys):
        oauth = {"grant": "client_credentials", "issuer": authority.issuer, "client_id": "robot"}
        return {"url": authority.url, "oauth": oauth | (keys or {"client_secret": SECRET})}

    return table


@pytest.fixture
def vault(authority, tmp_path):
    return {"url": authority.url, "oauth": {"folder": tmp_path / "logins"}}


@pytest.fixture
def command(vault, monkeypatch, capsys):
    """`proxy login` or `proxy logout`, with a browser whose user agrees."""
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    monkeypatch.setattr(webbrowser, "open", lambda url: browser.open(url).close())

    async def command(name="login", label="vault"):
        options = Namespace(command=name, server=label, browser=True)
        assert await login.run(McpSettings(servers={"vault": vault}), options) == 0
        return capsys.readouterr().out

    return command


async def error_of(hub):
    return (await hub.status())[0].error


async def test_client_credentials_get_one_token_and_another_when_it_is_rejected(authority, robot):
    async with running_hub(vault=robot()) as hub:
        assert [await run(hub, "read"), await run(hub, "read")] == [DONE] * 2
        assert authority.grants == ["client_credentials"]
        authority.access.clear()
        assert await asyncio.gather(*(run(hub, "read") for _ in range(5))) == [DONE] * 5
        assert authority.grants == ["client_credentials"] * 2
        assert await run(hub, "write") == DENIED
        assert authority.calls == ["read"] * 7


@pytest.mark.parametrize(
    "key", [ec.generate_private_key(ec.SECP256R1()), ed25519.Ed25519PrivateKey.generate()]
)
async def test_a_private_key_as_an_editor_saves_it(authority, robot, tmp_path, key):
    authority.public_key = key.public_key()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "key.pem").write_bytes(b"\xef\xbb\xbf" + pem.replace(b"\n", b"\r\n"))
    async with running_hub(vault=robot(private_key=tmp_path / "key.pem")) as hub:
        assert await run(hub, "read") == DONE


@pytest.mark.parametrize("transport", ["http", "sse"])
async def test_each_transport_carries_the_token(authority, robot, harbour, transport):
    oauth = robot(client_secret=SECRET, resource=authority.url)["oauth"]
    async with running_hub(harbour=harbour.table(transport, oauth=oauth)) as hub:
        seen = json.loads((await run(hub, "whoami")).text)
    assert seen["headers"]["authorization"] == "Bearer ***"


async def test_an_assertion_is_read_again_for_each_token(authority, robot, tmp_path):
    (file := tmp_path / "assertion").write_text(SECRET + "\r\n")
    async with running_hub(vault=robot(grant="jwt_bearer", assertion_file=file)) as hub:
        assert await run(hub, "read") == DONE
        file.write_text("withdrawn")
        authority.access.clear()
        assert await run(hub, "read") == DENIED


async def test_bad_credentials_name_their_key_and_not_their_value(authority, robot, tmp_path):
    (tmp_path / "key.pem").write_text("hush")
    for table, cause in [
        (robot(client_secret="hush-wrong"), "check oauth.client_id and its secret"),
        (robot(private_key=tmp_path / "key.pem"), "private_key should be a readable PEM key"),
        (robot(grant="jwt_bearer", assertion_file=tmp_path / "absent"), "assertion_file: cannot"),
        ({"url": authority.url}, "set oauth = true"),
    ]:
        async with running_hub(vault=table) as hub:
            assert cause in (error := await error_of(hub)) and "hush" not in error


async def test_an_issuer_that_gives_another_name_must_be_allowed(authority, vault, command):
    authority.alias = f"{authority.issuer}/oauth"
    with pytest.raises(ConfigError, match=r"set oauth\.allow_issuer_mismatch"):
        await command()
    vault["oauth"]["allow_issuer_mismatch"] = True
    assert "vault lists 4 tools" in await command()


async def test_a_running_proxy_follows_a_login_and_a_logout(authority, vault, command, tmp_path):
    async with running_hub(vault=vault) as hub:
        assert await error_of(hub) == "it needs a login; run `proxy login vault`"
        assert not authority.asked
        assert "vault lists 4 tools" in await command()
        assert await run(hub, "read") == DONE
        folder = tmp_path / "logins"
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})

        [token] = authority.refresh
        assert "deleted and revoked" in await command("logout")
        assert not authority.refresh
        assert token.encode() not in (folder / "oauth.sqlite3").read_bytes()
        assert await run(hub, "read") == DENIED
        assert "proxy login vault" in await eventually(lambda: error_of(hub))
        assert "There was no login" in await command("logout")


@pytest.mark.parametrize("client", [{}, {"client_id": "public"}])
async def test_those_who_share_a_login_refresh_it_once(authority, vault, command, client):
    vault["oauth"] |= client | {"redirect_uri": f"http://127.0.0.1:{free_port()}/back"}
    await command()
    assert authority.asked[0]["client_id"] == client.get("client_id", "registered")
    async with running_hub(vault=vault) as one, running_hub(vault=vault) as other:
        assert [await error_of(one), await error_of(other)] == [None, None]
        authority.access.clear()
        assert await asyncio.gather(*(run(hub, "read") for hub in [one, other] * 3)) == [DONE] * 6
        assert authority.grants == ["authorization_code", "refresh_token"]

        authority.end_logins()
        assert await run(one, "read") == DENIED
        assert "no longer accepted; run `proxy login" in await eventually(lambda: error_of(one))


async def test_an_issuers_outage_does_not_ask_for_a_login(authority, vault, command):
    await command()
    authority.access.clear()
    authority.down = True
    async with running_hub(vault=vault) as hub:
        assert await error_of(hub) == "OAuth failed: The token request failed with HTTP 503"


async def test_the_next_login_asks_for_the_scope_that_a_tool_missed(authority, vault, command):
    await command()
    async with running_hub(vault=vault) as hub:
        assert [await run(hub, "write"), await run(hub, "read")] == [DENIED, DONE]
        assert "more scopes: 'write'" in await command()
        assert await run(hub, "write") == DONE
    assert [set(each["scope"].split()) for each in authority.asked] == [{"read"}, {"read", "write"}]


async def test_a_login_that_cannot_be(authority, vault, command, robot):
    authority.declines = True
    with pytest.raises(ConfigError, match="access_denied"):
        await command()
    with pytest.raises(ConfigError, match="there are: vault"):
        await command(label="valut")
    for oauth, cause in (robot()["oauth"], "needs no login"), (False, "set oauth = true"):
        vault["oauth"] = oauth
        with pytest.raises(ConfigError, match=cause):
            await command()


async def test_a_copied_file_of_tokens_is_made_private(vault, command, tmp_path):
    await command()
    (file := tmp_path / "logins/oauth.sqlite3").chmod(0o644)
    async with running_hub(vault=vault) as hub:
        assert await run(hub, "read") == DONE
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


async def test_no_token_goes_to_a_server_that_a_caller_names(authority, vault, robot, command):
    await command()
    quiet = {"attach": "on_request"}
    async with (
        running_authority() as other,
        running_hub([authority.url, other.url], vault=vault | quiet, robot=robot() | quiet) as hub,
    ):
        assert [each.error for each in await hub.status()] == [None, None]
        with pytest.raises(InvalidRequest, match="another address"):
            await offer(hub, McpSource("vault", other.url))
        await asyncio.sleep(0.2)  # The configured connections open their event streams.
        grants, before = list(authority.grants), len(authority.seen)
        for url in authority.url, other.url:  # Not even at the very address of a configured one.
            assert not (await offer(hub, McpSource("mine", url), caller=Caller("eve"))).offered
        assert set(authority.seen[before:]) == set(other.seen) == {None}
        assert (authority.grants, other.grants) == (grants, [])


async def test_the_real_commands_show_no_token(authority, model, tmp_path):
    """The browser is on another machine, so its last address is pasted."""
    replies = call("quote") + call("complain") + call("write"), "Well."
    async with receiving("http") as receiver, ScriptedWorker(model, *replies) as worker:
        (tmp_path / "proxy.toml").write_text(f"""
            {model_table(worker, model)}
            [logging]
            level = "debug"
            [telemetry]
            capture_content = true
            [mcp.servers.vault]
            url = "{authority.url}"
            oauth = true
            required = true
        """)
        env = {"XDG_DATA_HOME": str(tmp_path), "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "proxy", "login", "vault", "--no-browser"),
            **dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE),
            env=os.environ | env,
            cwd=tmp_path,
        )
        try:
            prompt = (await process.stdout.readuntil(b"address here.")).decode()
            last = await visit(re.search(r"http://\S+", prompt)[0], follow=False)
            printed = b"".join(await process.communicate(f"oops\n '{last}'\r\n".encode())).decode()
        finally:
            if process.returncode is None:
                process.kill()
        assert process.returncode == 0 and "That is not" in printed and "Logged in" in printed

        async with (
            server(tmp_path, "--config", tmp_path / "proxy.toml", env=env) as served,
            clients(served.url, worker) as proxy,
        ):
            authority.access.clear()
            reply = await proxy.chat(extra_headers=TRACED)
            log = str(await served.stop())
    quoted, complaint, denied = [each["output"] for each in reply.choices[0].message.mcp_calls]
    assert quoted == "Bearer ***" and "Bad Bearer ***." in complaint and DENIED.text in denied
    assert "it needs a login with more scopes; run `proxy login vault`" in log
    assert "Bad Bearer ***." in (spans := str(receiver.spans()))
    assert "hush" not in f"{printed} {reply} {log} {spans} {worker.requests[-1].text}"
