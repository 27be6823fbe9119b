"""The fallback and the quota of the plugin guide. Its guard is tested with the MCP loop."""

import openai
import pytest

from proxy.testing import Reply, ScriptedWorker, running_proxy
from tests.harness import ASK, ROOT, clients, stack


def example(name, **settings):
    use = f"{ROOT}/examples/plugins/{name.lower()}.py:{name}"
    return [{"use": use, "before": "routing", "settings": settings}]


async def test_the_fallback_answers_unless_the_request_is_at_fault(model):
    refusals = [Reply(refuse=status) for status in (503, 429, 400)]
    async with (
        ScriptedWorker(model, "Large.", *refusals) as large,
        ScriptedWorker(model, respond=lambda _: "Small.") as small,
    ):
        models = [{"name": "m", "workers": [large.url]}, {"name": "small", "workers": [small.url]}]
        settings = {"models": models, "plugins": example("Fallback", model="small")}
        async with running_proxy(settings) as url, clients(url, large) as proxy:
            assert (await proxy.chat()).choices[0].message.content == "Large."
            for ask in proxy.chat, proxy.streamed:
                assert (await ask()).choices[0].message.content == "Small."
            with pytest.raises(openai.BadRequestError):
                await proxy.chat()
            await large.stop()
            create = proxy.client.responses.with_raw_response.create
            raw = await create(model="m", input=ASK)
    assert raw.headers["x-proxy-warning"] == "answered by the fallback model small"


async def test_the_quota_is_each_callers_own_and_outlasts_a_restart(model, tmp_path):
    tables = {
        "plugins": example("Quota", tokens_per_day=10),
        "server": {"api_keys": ["key", "other"]},
        "store": {"path": str(tmp_path / "store.db")},
    }
    async with stack(model, "Noon.", **tables) as proxy:
        await proxy.client.responses.input_tokens.count(model="m", input=ASK)
        await proxy.chat()
    async with stack(model, "Noon.", **tables) as proxy:
        with pytest.raises(openai.RateLimitError, match="10 tokens are used up"):
            await proxy.chat()
        assert await proxy.client.responses.input_tokens.count(model="m", input=ASK)
        other = proxy.client.with_options(api_key="other")
        assert (await other.responses.create(model="m", input=ASK)).output_text == "Noon."
