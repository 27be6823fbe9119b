import asyncio
import json
import re
import shutil

import aiohttp
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import ROOT, TIDE, call, eventually, free_port, stack

DASHBOARD = json.loads((ROOT / "examples/grafana/dashboard.json").read_text())
ALERTS = (ROOT / "examples/grafana/alerts.yml").read_text()
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]


async def scrape(proxy):
    async with proxy.http.get("/metrics") as reply:
        return await reply.text()


def value(page, name, **labels):
    samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


async def test_the_dashboard_and_the_manual_name_real_metrics(model):
    async with stack(model) as proxy:
        real = set(re.findall(r"^# TYPE ((?:proxy|gen_ai)_\w+)", await scrape(proxy), re.MULTILINE))
    pattern = r"\b(?:proxy|gen_ai_server)_\w+"
    queried = {name.removesuffix("_bucket") for name in re.findall(pattern, " ".join(QUERIES))}
    assert queried == real
    assert {name.removesuffix("_bucket") for name in re.findall(pattern, ALERTS)} <= real
    assert set(re.findall(pattern, (ROOT / "docs/observability.md").read_text())) == real


async def test_an_invalid_call_is_counted_and_still_delivered(model):
    async with stack(model, call("get_tide", port=[4]) + call("made_up")) as proxy:
        before = await scrape(proxy)
        calls = (await proxy.chat(tools=[TIDE])).choices[0].message.tool_calls
        after = await scrape(proxy)
    assert [(c.function.name, c.function.arguments) for c in calls] == [
        ("get_tide", '{"port": [4]}'),
        ("made_up", "{}"),
    ]
    for kind in "arguments", "undeclared_tool":
        counts = [value(p, "proxy_validation_failures_total", kind=kind) for p in (before, after)]
        assert counts[1] - counts[0] == 1


@pytest.mark.parametrize(
    ("fields", "passed"),
    [({}, 0), ({"tools": [TIDE]}, 1), ({"response_format": {"type": "json_object"}}, 1)],
)
async def test_a_plain_request_skips_the_stages_that_have_nothing_to_do(model, fields, passed):
    async with stack(model, "{}") as proxy:
        before = await scrape(proxy)
        await proxy.chat(**fields)
        after = await scrape(proxy)
    for stage, count in {"mcp": passed, "constraints": passed, "prompt": 1, "workers": 1}.items():
        was, now = (
            value(page, "proxy_stage_duration_seconds_count", stage=stage)
            for page in (before, after)
        )
        assert now - was == count


async def test_no_label_comes_from_a_request(model):
    async with stack(model, call("zzz")) as proxy:
        await proxy.chat(tools=[TIDE])
        for path in "/zzz", "/v1/models/zzz", "/v1/completions":
            await proxy.http.post(path, json={"model": "zzz", "prompt": "a"})
        assert "zzz" not in await scrape(proxy)


@pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed")
async def test_prometheus_answers_the_dashboards_queries_and_raises_an_alert(model, tmp_path):
    async with stack(model, "Noon.", model_settings={"aliases": ["m"], "name": "scraped"}) as proxy:
        await proxy.chat()
        config = (ROOT / "examples/docker/prometheus.yml").read_text().replace("10s", "1s")
        config = config.replace("proxy:8080", proxy.url.removeprefix("http://"))
        (tmp_path / "prometheus.yml").write_text("global: {evaluation_interval: 1s}\n" + config)
        (tmp_path / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 0s", ALERTS))
        address = f"127.0.0.1:{free_port()}"
        prometheus = await asyncio.create_subprocess_exec(
            "prometheus",
            f"--config.file={tmp_path}/prometheus.yml",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address={address}",
        )
        try:
            async with aiohttp.ClientSession(f"http://{address}") as http:

                async def query(text='proxy_tokens_total{model="scraped",kind="output"}'):
                    async with http.get("/api/v1/query", params={"query": text}) as reply:
                        return (await reply.json())["data"]["result"] if reply.ok else None

                assert (await eventually(query))[0]["value"][1] == "6"
                for text in QUERIES:
                    assert await query(text.replace("$__rate_interval", "1m")) is not None, text
                await proxy.worker.stop()
                with pytest.raises(openai.InternalServerError):
                    await proxy.chat()
                alert = 'ALERTS{alertname="ProxyModelHasNoWorker",model="scraped"}'
                assert (await eventually(lambda: query(alert)))[0]["metric"][
                    "alertstate"
                ] == "firing"
                async with http.get("/api/v1/rules") as reply:
                    [group] = (await reply.json())["data"]["groups"]
                assert {rule["health"] for rule in group["rules"]} == {"ok"}
        finally:
            prometheus.kill()
            await prometheus.wait()
