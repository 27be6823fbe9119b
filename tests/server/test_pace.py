"""`flush_interval = "auto"`, and the profile that stands for the cheapest settings."""

from pathlib import Path

import pytest

from proxy import ConfigError
from proxy.config.load import validate
from proxy.core import pace
from proxy.testing import Reply
from tests.harness import TIDE, call, stack

MODEL = {"name": "m", "workers": ["grpc://127.0.0.1:1"]}


def test_the_interval_follows_the_load(monkeypatch):
    clock = {"monotonic": 0.0, "process_time": 0.0}
    for name in clock:
        monkeypatch.setattr(pace, name, lambda name=name: clock[name])
    monkeypatch.setattr(pace, "_load", pace._Load())

    def after(seconds, share):
        clock["monotonic"] += seconds
        clock["process_time"] += seconds * share
        return pace.interval("auto")

    assert [after(0.5, 0.25) for _ in range(3)] == [0, 0, 0]
    assert [after(0.5, 0.4) for _ in range(5)] == [0.03, 0.06, 0.09, 0.1, 0.1]
    assert [after(0.5, 0.1) for _ in range(2)] == [0.04, 0]
    assert (after(0.5, 2), after(60, 0.29), pace.interval(0.5)) == (0.1, 0, 0.5)


@pytest.mark.parametrize("reader", ["grpcio", "lean"])
async def test_a_busy_proxy_gathers_tokens_but_not_the_first(model, reader, monkeypatch):
    monkeypatch.setattr(pace._load, "interval", lambda: 60)
    async with stack(
        model,
        Reply("abcdefghij", pace=0.02),
        server={"flush_interval": "auto"},
        model_settings={"connection": {"reader": reader}},
    ) as proxy:
        chunks = [chunk async for chunk in await proxy.chat(stream=True)]
    pieces = [text for chunk in chunks if (text := chunk.choices[0].delta.content)]
    assert "".join(pieces) == "abcdefghij"
    assert len(pieces) <= 3


async def test_a_call_that_a_busy_proxy_gathers_comes_as_soon_as_it_ends(model, monkeypatch):
    monkeypatch.setattr(pace._load, "interval", lambda: 3600)
    reply = Reply(call("get_tide", port="Cork"), pace=0.002)
    async with stack(model, reply, server={"flush_interval": "auto"}) as proxy:
        chunks = [chunk async for chunk in await proxy.chat(stream=True, tools=[TIDE])]
    first, *rest = [x.function for each in chunks for x in each.choices[0].delta.tool_calls or ()]
    assert first.name == "get_tide"
    assert "".join(each.arguments for each in rest) == '{"port": "Cork"}'


def test_the_fast_profile_fills_only_what_is_not_set(monkeypatch):
    def loaded(**tables):
        s = validate({"models": [MODEL]} | tables, Path())
        readers = [model.connection.reader for model in s.models]
        return s.server.http, s.server.flush_interval, s.logging.level, *readers

    fast = {"profile": "fast"}
    assert loaded() == ("hypercorn", "auto", "info", "grpcio")
    assert loaded(server=fast) == ("uvicorn", 0.1, "warning", "lean")
    own = MODEL | {"name": "n", "connection": {"reader": "grpcio"}}
    monkeypatch.setenv("PROXY_SERVER__FLUSH_INTERVAL", "0")
    assert loaded(
        server=fast | {"http": "hypercorn"}, logging={"level": "info"}, models=[MODEL, own]
    ) == ("hypercorn", 0, "info", "lean", "grpcio")


@pytest.mark.parametrize("value", ["soon", -1, 2, float("nan"), []])
def test_a_bad_interval_is_named(value):
    with pytest.raises(ConfigError, match=r'^server.flush_interval: should be "auto", or seconds'):
        validate({"models": [MODEL], "server": {"flush_interval": value}}, Path())
