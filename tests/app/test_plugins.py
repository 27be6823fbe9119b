import re

import pytest
from openai import PermissionDeniedError

from proxy import ConfigError, Forbidden
from tests.harness import ROOT, stack

EXAMPLE = f"{ROOT}/examples/plugins/disclaimer.py:Disclaimer"
seen = []


async def observe(request, call_next):
    seen.append((request.prompt is not None, request.grammar is not None))
    return await call_next(request)


async def refuse(request, call_next):
    raise Forbidden("Not today.")


async def crash(request, call_next):
    raise RuntimeError("s3cret")


class Half:
    async def __aenter__(self):
        raise OSError("no database")

    async def __call__(self, request, call_next):
        return await call_next(request)


class Unreachable(Half):
    async def __aexit__(self, *_):
        seen.append("left though never entered")


class Lasting:
    def __init__(self, context):
        self.context = context

    async def __aenter__(self):
        seen.append("entered")

    async def __aexit__(self, *_):
        await self.context.store.put("all", "notes", "last", b"bye")
        seen.append(await self.context.store.get("all", "notes", "last"))
        raise RuntimeError("It must not keep the others from stopping.")

    async def __call__(self, request, call_next):
        facts = self.context.models[request.model]
        seen.append((request.purpose, facts.context_length, facts.formats.tool.name))
        return await call_next(request)


async def test_a_plugin_lasts_from_the_start_to_the_stop_and_knows_the_models(model):
    seen.clear()
    plugins = [{"use": f"{__name__}:Lasting", "before": "routing"}]
    async with stack(model, "Noon.", plugins=plugins, model_settings={"aliases": ["n"]}) as proxy:
        assert seen == ["entered"]
        await proxy.chat()
        await proxy.client.responses.input_tokens.count(model="n", input="Hi")
    assert seen[1:] == [("generate", 32768, "qwen"), ("count", 32768, "qwen"), b"bye"]


async def test_a_failed_start_stops_the_plugins_that_had_started(model):
    seen.clear()
    plugins = [{"use": f"{__name__}:{name}"} for name in ("Lasting", "Unreachable")]
    with pytest.raises(ConfigError):
        async with stack(model, plugins=plugins):
            pass
    assert seen == ["entered", b"bye"]


async def test_the_example_edits_the_request_and_the_stream(model):
    plugin = {"use": EXAMPLE, "settings": {"rule": "Be brief.", "notice": "Check it."}}
    async with stack(model, "Noon.", "Noon.", plugins=[plugin]) as proxy:
        for ask in proxy.chat, proxy.streamed:
            assert (await ask()).choices[0].message.content == "Noon.\n\nCheck it."
        assert "Be brief." in proxy.worker.requests[0].text


async def test_the_test_in_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S):
        exec(code, names)
    await names["test_the_notice"](tmp_path)


async def test_a_plugin_runs_at_its_stated_place(model):
    places = "workers", "prompt", "constraints"
    plugins = [{"use": f"{__name__}:observe", "before": place} for place in places]
    seen.clear()
    async with stack(model, "{}", plugins=plugins) as proxy:
        await proxy.chat(response_format={"type": "json_object"})
    assert seen == [(False, False), (True, False), (True, True)]


async def test_a_plugin_by_entry_point_guards_every_route(model, tmp_path, monkeypatch):
    package = tmp_path / "gate-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: gate\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[proxy.middleware]\ngate = {__name__}:refuse\n")
    monkeypatch.syspath_prepend(tmp_path)
    async with stack(model, plugins=[{"use": "gate"}]) as proxy:
        with pytest.raises(PermissionDeniedError, match="Not today"):
            await proxy.chat(stream=True)
        with pytest.raises(PermissionDeniedError):
            await proxy.client.completions.create(model="m", prompt="a")


async def test_a_crash_is_a_500_that_tells_the_client_nothing(model):
    async with stack(model, plugins=[{"use": f"{__name__}:crash"}]) as proxy:
        async with proxy.http.post("/v1/completions", json={"model": "m", "prompt": "a"}) as reply:
            text = await reply.text()
    assert reply.status == 500
    assert "x-request-id" in text and "s3cret" not in text


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        ({"use": EXAMPLE}, "plugins[0].settings.rule: this key is required"),
        ({"use": EXAMPLE, "settings": {"rule": "", "notise": ""}}, "did you mean notice?"),
        ({"use": f"{__name__}:observe", "settings": {"a": 1}}, "takes no settings"),
        ({"use": f"{__name__}:observe", "before": "reasoning"}, "one of routing, mcp, tool_choice"),
        ({"use": f"{__name__}:Unreachable"}, "plugins[0]: cannot start: OSError: no database"),
        ({"use": f"{__name__}:Half"}, "needs both __aenter__ and __aexit__"),
        ({"use": "absent"}, "no such entry point"),
        ({"use": "absent:Thing"}, "No module named 'absent'"),
        ({"use": "absent.py:Thing"}, "No such file"),
        ({"use": "os:getcwd"}, "too many positional arguments"),
    ],
)
async def test_a_plugin_that_cannot_load_stops_the_start(model, plugin, message):
    with pytest.raises(ConfigError) as fault:
        async with stack(model, plugins=[plugin]):
            pass
    assert message in str(fault.value)
