"""Which worker gets a round, and which workers there are."""

import socket
from dataclasses import replace

import pytest

from proxy.config.pool import PoolSettings
from proxy.core.request import Generation, Round
from proxy.testing import Reply, ScriptedWorker
from proxy.workers.discovery import addresses
from tests.workers.pool.rig import content, drain, rig

SYSTEM = "You are thorough. " * 100


def hold(*workers):
    for worker in workers:
        worker.respond = lambda _: Reply("busy", hold_at=1)


async def test_new_conversations_go_to_the_least_loaded(folder, one, two):
    one.queue(Reply("busy", hold_at=1))
    async with rig(folder, one, two) as stage, await stage.open("long"):
        assert [content(await stage.run(f"q{n}")) for n in range(4)] == ["two"] * 4


async def test_conversations_with_one_system_prompt_spread_and_each_returns(folder, one, two):
    async with rig(folder, one, two) as stage:
        homes = {n: content(await stage.run(SYSTEM, f"q{n}")) for n in range(6)}
        assert sorted(homes.values()) == ["one"] * 3 + ["two"] * 3
        for n in (0, 2, 5, 3, 1, 4):
            assert content(await stage.run(SYSTEM, f"q{n}", "and then?")) == homes[n]
            assert content(await stage.run(SYSTEM, f"q{n}", "and then?", "why?")) == homes[n]


async def test_a_completion_follows_the_prompt_that_it_extends(folder, one, two):
    async with rig(folder, one, two) as stage:
        texts = [SYSTEM + "more " * 40 * n for n in range(4)]
        assert {content(await stage.run(request={"raw": text})) for text in texts} == {"one"}


async def test_a_popular_prompt_does_not_overload_its_worker(folder, one, two):
    hold(one, two)
    async with rig(folder, one, two) as stage:
        streams = [await stage.open(SYSTEM, "same") for _ in range(40)]
        assert min(await stage.active()) >= 16
        for stream in streams:
            await stream.aclose()
        assert await stage.active() == [0, 0]


async def test_a_resumed_round_returns_to_its_worker_while_that_is_up(folder, one, two):
    async with rig(folder, one, two) as stage:
        request = stage.request()
        resumed = replace(request, round=Round(previous=Generation(request, [1], two.url)))
        for _ in range(2):
            assert content(await drain(await stage.stage(resumed))) == "two"
        two.healthy = False
        await stage.until_up(True, False)
        assert content(await drain(await stage.stage(resumed))) == "one"


@pytest.fixture
def dns(monkeypatch):
    """The addresses of `workers.test`. With none, the look-up fails."""
    records, real = [], socket.getaddrinfo

    def resolve(name, *args, **options):
        if name != "workers.test":
            return real(name, *args, **options)
        if not records:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (one, 0)) for one in records]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return records


@pytest.mark.parametrize(
    ("records", "mode", "expected"),
    [
        (["10.0.0.1", "10.0.0.2"], "auto", {"10.0.0.1", "10.0.0.2"}),
        (["10.0.0.1", "fd00::1"], "auto", {"10.0.0.1"}),
        (["fd00::1", "fd00::2"], "auto", {"fd00::1", "fd00::2"}),
        (["::1", "127.0.0.1"], "auto", {None}),
        (["1.0.0.1", "1.0.0.2"], "auto", {None}),
        (["1.0.0.1", "1.0.0.2"], "always", {"1.0.0.1", "1.0.0.2"}),
        (["10.0.0.1", "10.0.0.2"], "never", {None}),
    ],
)
async def test_which_addresses_are_workers(dns, records, mode, expected):
    """Only the look-up runs: nothing is dialled."""
    dns += records
    assert await addresses("http://workers.test", PoolSettings(expand_dns=mode)) == expected


class Pod(ScriptedWorker):
    host = "127.0.0.2"

    def bind(self, server):
        self.port = server.add_insecure_port(f"{self.host}:{self.port}")


async def test_a_headless_service_grows_shrinks_and_outlasts_its_dns(folder, dns):
    slow = Reply("first", hold_at=1)
    async with Pod(folder, slow, respond=lambda _: "first") as first:
        second = Pod(folder, respond=lambda _: "second", port=first.port)
        second.host = "127.0.0.3"
        dns.append(first.host)
        async with second, rig(folder, f"grpc://workers.test:{first.port}") as stage:
            stream = await stage.open("long")
            dns.append(second.host)
            await stage.until_up(True, True)
            assert content(await stage.run("a")) == "second"

            dns.remove(first.host)
            await stage.until_up(True)
            slow.release()
            assert content(await drain(stream)) == "first"

            dns.clear()
            for healthy in (False, True):
                second.healthy = healthy
                await stage.until_up(healthy)
            assert content(await stage.run("b")) == "second"
