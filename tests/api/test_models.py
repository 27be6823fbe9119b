"""What `/v1/models` says of a model's context, to the SDKs and to Codex."""

import pytest

from proxy.testing import running_proxy, write_model
from tests.app.test_catalog import ollama as ollama
from tests.backends.test_chat import upstream as upstream
from tests.harness import clients, eventually, free_port, stack


async def listing(proxy):
    async with proxy.http.get("/v1/models?client_version=1.0") as reply:
        return await reply.json()


async def test_every_name_has_the_context_that_is_enforced(tmp_path):
    model = write_model(tmp_path, context_length=40_000)
    async with stack(model, model_settings={"aliases": ["other"], "context_length": 32_768}) as s:
        body = await listing(s)
        assert (await s.client.models.retrieve("other")).max_model_len == 32_768
    cards = [(x["id"], x["max_model_len"], x["max_input_tokens"]) for x in body["data"]]
    assert cards == [("m", 32_768, 32_768), ("other", 32_768, 32_768)]
    first, second = body["models"]
    assert (first["slug"], second["slug"]) == ("m", "other")
    assert (first["context_window"], first["auto_compact_token_limit"]) == (32_768, 24_576)
    assert first["truncation_policy"] == {"mode": "tokens", "limit": 3276}
    assert first["input_modalities"] == ["text"] and first["supported_reasoning_levels"]


@pytest.mark.parametrize("context", [None, 4096])
async def test_a_model_without_a_worker_or_not_yet_open_has_what_is_configured(ollama, context):
    given = {"context_length": context} if context else {}
    down = {"name": "down", "workers": [f"http://127.0.0.1:{free_port()}"], "context_length": 999}
    models = [{"name": "default", "workers": [ollama.url]} | given, down]
    async with running_proxy({"models": models}, wait=False) as url, clients(url, None) as proxy:

        async def offered():
            return "smol:latest" in str(body := await listing(proxy)) and body

        body = await eventually(offered)
    expected = {"down": 999, "smol:latest": context, "ann/big:8b": context}
    assert {x["id"]: x["max_model_len"] for x in body["data"]} == expected
    assert {x["slug"]: x["context_window"] for x in body["models"]} == expected
