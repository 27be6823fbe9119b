import asyncio
import json

import pytest

from proxy.core.errors import InvalidRequest
from proxy.core.request import Caller, McpSource, Tool
from proxy.mcp.allowlist import Allowlist
from tests.mcp.servers import offer, old, run, running_hub


async def seen_by_server(hub, *sources, caller=None):
    toolset = await offer(hub, *sources, caller=caller)
    outcome = await hub.call(toolset.offered["whoami"], {}, 60)
    return json.loads(outcome.text)["headers"]


async def test_only_shared_names_get_their_servers_label_and_the_clients_tool_wins():
    servers = {
        "north dock": old(allow=["add", "pid"]),
        "south": old(allow=["add", "env", "grow"], aliases={"env": "surroundings"}),
    }
    async with running_hub(**servers) as hub:
        toolset = await offer(hub, tools=(Tool("grow"),))
        assert list(toolset.offered) == ["north_dock__add", "pid", "south__add", "surroundings"]
        assert "does not offer grow" in toolset.warnings[0]
        assert "cwd" in (await run(hub, "surroundings")).text


async def test_deny_beats_ask_and_asking_needs_an_api_that_can():
    async with running_hub(old=old(deny=["[fh]*", "die", "spawn"], ask=["grow", "die"])) as hub:
        toolset = await offer(hub)
        assert list(toolset.offered) == ["add", "env", "pid"]
        assert "grow: they need approval" in toolset.warnings[0]

        toolset = await offer(hub, can_ask=True)
        asks = {name: each.ask for name, each in toolset.offered.items()}
        assert asks == {"add": False, "env": False, "grow": True, "pid": False}


async def test_a_request_can_tighten_the_policy_but_not_loosen_it(harbour):
    async with running_hub(h=harbour.table(deny=["die"], ask=["book"])) as hub:
        source = McpSource(
            "h",
            allowed=("die", "book", "echo", "fail", "chart"),
            denied=("chart",),
            ask=True,
            ask_overrides={"book": False, "echo": False},
        )
        toolset = await offer(hub, source, can_ask=True)
        asks = {name: each.ask for name, each in toolset.offered.items()}
        assert asks == {"book": True, "echo": False, "fail": True}
        assert "does not offer die" in toolset.warnings[0]

        toolset = await offer(hub, McpSource("h", read_only=True))
        assert list(toolset.offered) == ["chart", "echo", "slow_read", "whoami"]


async def test_on_request_servers_wait_to_be_named_and_keep_the_configured_order():
    servers = {
        "first": old(allow=["pid"], attach="on_request"),
        "second": old(allow=["add"], attach="on_request"),
    }
    async with running_hub(**servers) as hub:
        assert not (await offer(hub)).offered
        both = await offer(hub, McpSource("second"), McpSource("first"))
        assert list(both.offered) == ["pid", "add"]
        with pytest.raises(InvalidRequest, match="Known labels: first, second"):
            await offer(hub, McpSource("third"))
        with pytest.raises(InvalidRequest, match="same server_label"):
            await offer(hub, McpSource("first"), McpSource("first"))


@pytest.mark.parametrize("transport", ["http", "old-http", "sse"])
async def test_only_named_headers_are_forwarded_and_callers_never_mix(harbour, transport):
    table = harbour.table(transport, headers={"X-Team": "ops"}, forward_headers=["X-User"])
    async with running_hub(h=table) as hub:
        callers = [Caller("key", {"x-user": f"u{n % 3}", "cookie": "c"}) for n in range(9)]
        seen = await asyncio.gather(*(seen_by_server(hub, caller=each) for each in callers))
        assert [each["x-user"] for each in seen] == ["u0", "u1", "u2"] * 3
        assert all(each["x-team"] == "ops" and "cookie" not in each for each in seen)
        assert "x-user" not in await seen_by_server(hub)
        if transport == "old-http":
            assert len({each["mcp-session-id"] for each in seen}) == 3

        source = McpSource("h", headers={"X-User": "tool", "X-Team": "root"})
        headers = await seen_by_server(hub, source)
        assert (headers["x-user"], headers["x-team"]) == ("tool", "ops")
        assert "not sent the headers x-team" in (await offer(hub, source)).warnings[0]


async def test_a_requests_own_url_needs_the_allowlist(harbour):
    source = McpSource("mine", f"{harbour.url}/mcp", {"Authorization": "Bearer own"})
    async with running_hub(old=old(attach="on_request")) as hub:
        with pytest.raises(InvalidRequest, match=r"mcp\.allowed_urls"):
            await offer(hub, source)
    async with running_hub([harbour.url], old=old(attach="on_request")) as hub:
        headers = await seen_by_server(hub, source, caller=Caller("key", {"x-user": "u"}))
        assert headers["authorization"] == "Bearer own" and "x-user" not in headers
        with pytest.raises(InvalidRequest, match="another address"):
            await offer(hub, McpSource("old", source.url))
        for bad in {"Host": "other"}, {"X-A": "1\r\nX-B: 2"}, {"a b": "1"}:
            with pytest.raises(InvalidRequest, match="Bad header"):
                await offer(hub, McpSource("mine", source.url, bad))


async def test_a_redirect_must_stay_on_the_allowlist(harbour):
    source = McpSource("mine", f"{harbour.url}/moved")
    away = McpSource("mine", f"{harbour.url}/away")
    async with running_hub([source.url, away.url]) as hub:
        for each in source, away:
            with pytest.raises(InvalidRequest, match=r"outside mcp\.allowed_urls"):
                await offer(hub, each)
    async with running_hub([source.url, f"{harbour.url}/mcp"]) as hub:
        assert "echo" in (await offer(hub, source)).offered


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://tools.example/mcp", True),
        ("https://TOOLS.example:443/mcp/a?key=1", True),
        ("https://a.b.team.example/x", True),
        ("https://team.example/", False),
        ("https://myteam.example/", False),
        ("http://tools.example/mcp", False),
        ("https://tools.example:8443/mcp", False),
        ("https://tools.example/mcp2", False),
        ("https://tools.example/mcp/../admin", False),
        ("https://tools.example/mcp/%2e%2e/admin", False),
        ("https://tools.example.other.example/mcp", False),
        ("https://tools.example@other.example/mcp", False),
        ("https://other.example\\.team.example/", False),
        ("https://tools.example:0/mcp", False),
        ("https://tools.example:x/mcp", False),
        ("stdio://mcp-server-time", False),
        ("mcp-server-time", False),
        ("", False),
    ],
)
def test_the_allowlist_matches_whole_hosts_and_whole_path_segments(url, allowed):
    allowlist = Allowlist(["https://tools.example/mcp", "https://*.team.example"])
    assert allowlist.allows(url) is allowed


async def test_a_tool_that_cannot_be_called_is_withheld_alone_and_named():
    async with running_hub(old=old("odd")) as hub:
        toolset = await offer(hub)
        [status] = await hub.status()
        assert (await run(hub, "add", numbers=[1, 2])).text == "3"
        assert not (await offer(hub, McpSource("old", allowed=("add",)))).warnings
    assert len(toolset.offered) == 9 and "rows" in toolset.offered
    assert list(toolset.offered) == [tool.name for tool in status.tools]
    assert [text.removeprefix("MCP server old does not offer ") for text in toolset.warnings] == [
        "batch: the server takes only task-based calls, which the proxy does not make",
        "blank, schemaless: the server lists no valid inputSchema",
        "unnamed: the server lists no valid name",
        "wordy: the server lists no valid description",
    ]
