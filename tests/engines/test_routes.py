"""llama.cpp's other routes through the proxy, each compared with the engine's own answer."""

import aiohttp
import openai
import pytest

from tests.engines.engine import DIR, SMALL, Engine, fetch, started

PORT = 21091
URL = f"http://127.0.0.1:{PORT}"
TEXT = "High water at Brést is at 06:10.<|im_end|>"


@pytest.fixture(scope="module")
def engine():
    command = [
        *(DIR / "llama/bin/llama-server", "--model", DIR / f"{SMALL.name}.gguf", "--threads", 1),
        *("--host", "127.0.0.1", "--port", PORT, "--ctx-size", 512, "--parallel", 1),
        *("--embeddings", "--pooling", "mean", "--ubatch-size", 64, "--metrics"),
    ]
    with started("llamacpp-routes", command, lambda: fetch(PORT, "/health")):
        yield Engine({"workers": [URL]}, lambda: 0, {"routes": {"/metrics/engine": True}})


async def post(url, **body):
    async with aiohttp.ClientSession() as http, http.post(str(url), json=body) as reply:
        return await reply.json()


@pytest.mark.parametrize("protocol", ["auto", "chat"])
async def test_embeddings_tokens_and_metrics(engine, protocol):
    engine = Engine(engine.model | {"protocol": protocol}, engine.running, engine.tables)
    async with engine.client() as client:
        reply = await client.embeddings.create(model="demo", input=["High water", "Low water"])
        own = await post(f"{URL}/v1/embeddings", input=["High water", "Low water"])
        assert reply.model == "demo" and reply.usage.prompt_tokens == own["usage"]["prompt_tokens"]
        for ours, theirs in zip(reply.data, own["data"], strict=True):
            assert ours.embedding == pytest.approx(theirs["embedding"], abs=1e-3)
        with pytest.raises(openai.APIStatusError, match="too large"):
            await client.embeddings.create(model="demo", input="tide " * 100)

        at = client.base_url.join
        refusal = await post(at("/v1/rerank"), query="tide", documents=["a"])
        assert refusal["error"]["code"] == "route_not_served"
        assert "--reranking" in refusal["error"]["message"]
        for options in {"with_pieces": True}, {}:
            tokens = (await post(at("/tokenize"), content=TEXT, **options))["tokens"]
            assert tokens == (await post(f"{URL}/tokenize", content=TEXT, **options))["tokens"]
        assert (await post(at("/detokenize"), tokens=tokens))["content"] == TEXT
        async with aiohttp.ClientSession() as http, http.get(str(at("/metrics/engine"))) as page:
            assert "llamacpp:prompt_tokens_total" in await page.text()
