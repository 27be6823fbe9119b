import asyncio
import json
import os
import signal
import subprocess
import sys

import aiohttp
import pytest
from opentelemetry import baggage, context

from proxy.core.errors import ConfigError
from proxy.core.request import McpSource
from proxy.mcp import Outcome
from tests.harness import ROOT, eventually
from tests.mcp.servers import Harbour, key, offer, old, run, running_hub

posix = pytest.mark.skipif(os.name != "posix", reason="looks at processes with signals")


async def gone(*pids):
    """A process that nobody has reaped yet counts as gone."""

    def alive(pid):
        try:
            os.kill(int(pid), 0)
            with open(f"/proc/{pid}/stat") as stat:
                return stat.read().rpartition(")")[2].split()[0] != "Z"
        except ProcessLookupError:
            return False
        except FileNotFoundError:
            return True

    await eventually(lambda: asyncio.to_thread(lambda: not any(map(alive, pids))))


async def replaced(hub):
    async def answers():
        return (await run(hub, "pid")).error is None

    await eventually(answers, 25)  # Before the periodic listing could have noticed.


@pytest.mark.parametrize(
    ("transport", "version"),
    [("stdio", "2026"), ("http", "2026"), ("old-http", "2025"), ("sse", "2025")],
)
async def test_each_transport_carries_calls_errors_cancellation_and_large_results(
    harbour, transport, version
):
    async with running_hub(harbour=harbour.table(transport)) as hub:
        assert await run(hub, "echo", text="é⚓") == Outcome("é⚓")
        assert json.loads((await run(hub, "whoami")).text)["version"].startswith(version)

        failed = await run(hub, "fail")
        assert failed.error == "tool_error" and "the berth is taken" in failed.text

        slow = key()
        task = asyncio.create_task(run(hub, "slow_write", key=slow))
        await harbour.noted(f"started {slow}")
        task.cancel()
        await harbour.noted(f"cancelled {slow}")

        # The SDK's own limit is 1 MiB. The loop's tests send 50 MB over HTTP.
        size = 2_000_000 if "http" in transport else 50_000_000
        huge = await run(hub, "echo", text="0123456789", times=size // 10)
        assert (len(huge.text), huge.error) == (size, None)
        assert await run(hub, "echo", text="still here") == Outcome("still here")


async def test_binary_content_is_described(harbour):
    async with running_hub(harbour=harbour.table()) as hub:
        assert (await run(hub, "chart")).text.splitlines() == [
            "[image: image/png, 300 bytes, not shown]",
            "[resource file:///a.pdf: application/pdf, 2 bytes, not shown]",
            "[resource file:///log]",
            "calm",
            "[link to tides: file:///tides]",
            '{"depth":4}',
        ]


async def test_legacy_sse_is_found_at_any_path(harbour):
    async with running_hub(harbour={"url": f"{harbour.url}/events", "required": True}) as hub:
        assert await run(hub, "echo", text="hi") == Outcome("hi")


async def test_baggage_stays_here(harbour):
    async with running_hub(harbour=harbour.table()) as hub:
        token = context.attach(baggage.set_baggage("customer", "blackbeard"))
        seen = await run(hub, "whoami")
        context.detach(token)
    assert "version" in seen.text and "blackbeard" not in seen.text


async def test_a_server_is_told_who_calls(harbour):
    async with running_hub(harbour=harbour.table()) as hub:
        meta = json.loads((await run(hub, "whoami")).text)["meta"]
    assert meta["io.modelcontextprotocol/clientInfo"]["name"] == "llm-edge-proxy"


@pytest.mark.parametrize(
    "flags", ["plain", "noisy", "fragile", "blank-second", "blank-last", "blank-last picky"]
)
async def test_an_old_server_is_listed_over_all_pages_in_a_stable_order(flags):
    async with running_hub(old=old(*flags.split())) as hub:
        [status] = await hub.status()
        names = [tool.name for tool in status.tools]
        assert names == ["add", "die", "env", "flood", "grow", "hang", "pid", "spawn"]
        assert await run(hub, "add", numbers=[1, 2]) == Outcome("3")


async def test_new_tools_appear_on_old_and_new_revisions(harbour):
    async with running_hub(old=old(), new=harbour.table()) as hub:
        await run(hub, "old__grow", name="anchor")
        await run(hub, "new__grow", name="buoy")
        # Well before the next periodic listing.
        async with asyncio.timeout(25):
            assert await run(hub, "anchor") == Outcome("0")
            assert await run(hub, "buoy") == Outcome("new")


@pytest.mark.parametrize("tool", ["die", "flood"])
async def test_a_child_that_is_killed_or_writes_without_end_is_replaced(tool):
    async with running_hub(old=old()) as hub:
        first = await run(hub, "pid")
        assert (await run(hub, tool)).error == "connection_lost"
        second = await run(hub, "pid")
        assert second.error is None and second != first


async def test_calls_that_start_together_each_get_their_own_result():
    async with running_hub(old=old()) as hub:
        calls = [run(hub, "add", numbers=[n, 1], padding="x" * 5000) for n in range(100)]
        assert await asyncio.gather(*calls) == [Outcome(str(n + 1)) for n in range(100)]


@posix
async def test_a_call_that_is_given_up_while_the_child_reads_nothing_is_never_sent():
    async def started(*calls):
        tasks = [asyncio.create_task(hub.call(offered[x], given, 60)) for x, given in calls]
        for _ in range(100):
            await asyncio.sleep(0)
        return tasks

    async with running_hub(old=old()) as hub:
        pid, offered = await run(hub, "pid"), (await offer(hub)).offered
        os.kill(int(pid.text), signal.SIGSTOP)
        filling, deadly = await started(("add", {"numbers": [2], "pad": "x" * 2**21}), ("die", {}))
        deadly.cancel()
        [last] = await started(("pid", {}))
        os.kill(int(pid.text), signal.SIGCONT)
        assert (await filling, await last) == (Outcome("2"), pid)


async def test_an_answer_counts_though_the_child_never_reads_the_calls_behind_it():
    async with running_hub(old=old()) as hub:
        large = {"numbers": [2], "pad": "x" * 2**20}
        calls = run(hub, "add", **large), run(hub, "die"), run(hub, "add", **large)
        first, second, _ = await asyncio.gather(*calls)
        assert (first, second.error) == (Outcome("2"), "connection_lost")


async def test_one_refused_listing_is_borne_but_a_session_that_only_refuses_is_replaced():
    async with running_hub(old=old()) as hub:
        first = await run(hub, "pid")
        await run(hub, "grow", name="anchor", flag="busy")
        await run(hub, "anchor")
        assert await run(hub, "pid") == first

        await run(hub, "add", flag="stale")
        assert (await run(hub, "pid")).error == "protocol_error"
        await replaced(hub)


@posix
async def test_a_child_that_dies_while_idle_is_replaced_and_leaves_nothing_behind():
    async with running_hub(old=old()) as hub:
        first, grandchild = await run(hub, "pid"), await run(hub, "spawn")
        os.kill(int(first.text), 9)
        await gone(first.text, grandchild.text)
        await replaced(hub)


@posix
async def test_a_hung_child_times_out_and_is_replaced():
    async with running_hub(old=old(timeout=0.3, connect_timeout=2)) as hub:
        first = await run(hub, "pid")
        assert (await run(hub, "hang")).error == "timeout"
        await gone(first.text)
        await replaced(hub)


async def test_remote_servers_killed_mid_call_come_back_and_no_call_is_repeated(tmp_path):
    harbour, kinds = Harbour(tmp_path), ["http", "old-http", "sse"]
    tables = {kind: harbour.table(kind, required=False) for kind in kinds}
    with harbour.serving():
        async with running_hub(**tables) as hub:
            calls = [asyncio.create_task(run(hub, f"{k}__slow_write", key=k)) for k in kinds]
            for kind in kinds:
                await harbour.noted(f"started {kind}")
            await run(hub, "http__die", key="now")
            assert [(await call).error for call in calls] == ["connection_lost"] * 3

            async def all_down():
                return len((await offer(hub)).warnings) == 3

            await eventually(all_down)
            with harbour.serving():
                for kind in kinds:
                    assert await run(hub, f"{kind}__echo", text="back") == Outcome("back")
    assert [harbour.count(f"started {kind}") for kind in kinds] == [1, 1, 1]


async def test_a_call_refused_for_an_expired_session_is_sent_on_a_new_one(harbour):
    async with running_hub(harbour=harbour.table("old-http")) as hub:
        session = json.loads((await run(hub, "whoami")).text)["headers"]["mcp-session-id"]
        async with aiohttp.request(
            "DELETE", f"{harbour.url}/mcp", headers={"mcp-session-id": session}
        ) as reply:
            assert reply.ok
        berth = key()
        assert await run(hub, "book", key=berth) == Outcome(f"receipt {berth}")
    assert harbour.count(f"booked {berth}") == 1


async def test_broken_servers_say_why_and_leave_the_others_alone(harbour, tmp_path):
    servers = {
        "good": old(),
        "absent": {"command": "no-such-mcp-server"},
        "one-string": {"command": "no-such-runner --token abc"},
        "crashing": old("broken", env={"KEY": "sk-very-secret"}),
        "mute": old("mute", connect_timeout=1),
        "endless": old("endless"),
        "homeless": old(cwd=tmp_path / "nowhere"),
        "flooding": {"url": f"{harbour.url}/flood", "transport": "http"},
        "locked": {"url": f"{harbour.url}/locked?key=sk-very-secret"},
    }
    async with running_hub(**servers) as hub:
        errors = {status.server: status.error for status in await hub.status()}
        toolset = await offer(hub)
    assert errors["good"] is None and "add" in toolset.offered
    assert "no-such-mcp-server was not found" in errors["absent"]
    assert "arguments belong in args" in errors["one-string"]
    assert "the key *** is wrong" in errors["crashing"]
    assert "did not answer within 1 seconds" in errors["mute"]
    assert "100 pages" in errors["endless"]
    assert "nowhere does not exist" in errors["homeless"]
    assert "too large" in errors["flooding"]
    assert "HTTP 401" in errors["locked"]
    assert "secret" not in str(errors) and "abc" not in str(errors)
    assert len(toolset.warnings) == 8 and str(tmp_path) not in str(toolset.warnings)


async def test_a_slow_server_does_not_hold_up_the_start_or_the_end():
    async with (
        asyncio.timeout(60),
        running_hub(mute=old("mute", connect_timeout=600), old=old()) as hub,
    ):
        assert hub.configured


async def test_a_server_that_fails_at_first_is_tried_again(tmp_path):
    async with running_hub(late=old(env={"NEEDS": str(tmp_path / "ready")})) as hub:
        [listing] = (await offer(hub, McpSource("late"))).listings
        assert listing.error and not listing.tools
        (tmp_path / "ready").touch()
        assert await run(hub, "add", numbers=[2]) == Outcome("2")


async def test_a_required_server_that_fails_stops_the_start():
    with pytest.raises(ConfigError, match=r"required MCP server vital .*is wrong"):
        async with running_hub(vital=old("broken", required=True)):
            pass


async def test_a_child_gets_its_own_variables_and_not_the_proxys_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("WORKER_KEY", "secret")
    monkeypatch.setenv("SSL_CERT_DIR", "/etc/company")
    async with running_hub(old=old(env={"PORT": 80}, cwd=tmp_path)) as hub:
        seen = json.loads((await run(hub, "env")).text)
    assert (seen["PORT"], seen["SSL_CERT_DIR"]) == ("80", "/etc/company")
    assert seen["cwd"] == str(tmp_path.resolve()) and "WORKER_KEY" not in seen


@posix
async def test_closing_ends_a_stubborn_child_and_its_children():
    async with running_hub(old=old("stubborn")) as hub:
        pids = [(await run(hub, tool)).text for tool in ("pid", "spawn")]
    await gone(*pids)


_HOST = """
import asyncio, sys
from proxy.config.mcp import McpSettings
from proxy.core.request import Request
from proxy.mcp import Hub
from proxy.middleware.mcp.loop import McpLoop

async def main():
    await Hub(McpSettings()).start()
    print("mcp" in sys.modules)
    hub = Hub(McpSettings.model_validate_json(sys.argv[1]))
    await hub.start()
    offered = (await hub.offer(Request("r", "m"))).offered
    for tool in "pid", "spawn":
        print((await hub.call(offered[tool], {}, 60)).text, flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


@posix
def test_the_sdk_is_loaded_only_for_servers_and_no_child_outlives_kill_9():
    settings = json.dumps({"servers": {"old": old("stubborn", required=True)}})
    command = [sys.executable, "-c", _HOST, settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as host:
        try:
            lines = (line.strip() for line in host.stdout if "mcp server" not in line)
            imported, *pids = (next(lines) for _ in range(3))
        finally:
            host.kill()
    assert imported == "False"
    asyncio.run(gone(*pids))


async def test_arguments_that_are_no_json_fail_only_their_own_call():
    causes = [("\ud800", "surrogate"), ({"\ud800": 1}, "surrogate"), (object(), "unknown type")]
    async with running_hub(old=old()) as hub:
        pid = await run(hub, "pid")
        for value, cause in causes:
            bad, good = await asyncio.gather(
                run(hub, "add", numbers=[1], note=value), run(hub, "add", numbers=[2])
            )
            assert (bad.error, good) == ("invalid_arguments", Outcome("2"))
            assert cause.encode() in bad.text.encode()
        assert await run(hub, "pid") == pid
