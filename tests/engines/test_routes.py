"""llama.cpp's other routes and its adapters through the proxy."""

import random
import struct

import aiohttp
import openai
import pytest

from tests.engines.engine import DIR, SMALL, Engine, fetch, started
from tests.model.ggufs import pack

PORT = 21091
URL = f"http://127.0.0.1:{PORT}"
WIDTH = 960
TEXT = "High water at Brést is at 06:10.<|im_end|>"


def write_lora(path):
    """Noise of rank 1 on the first layer's attention, which is enough to change any answer."""
    header = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    data = b"GGUF" + struct.pack("<IQQ", 3, 2, len(header))
    data += b"".join(pack(key) + struct.pack("<I", 8) + pack(text) for key, text in header.items())
    for n, (half, shape) in enumerate({"a": (WIDTH, 1), "b": (1, WIDTH)}.items()):
        data += pack(f"blk.0.attn_output.weight.lora_{half}")
        data += struct.pack("<IQQIQ", 2, *shape, 0, n * 4 * WIDTH)
    noise = random.Random(0)
    weights = struct.pack(f"<{2 * WIDTH}f", *(noise.gauss(0, 3) for _ in range(2 * WIDTH)))
    path.write_bytes(data + bytes(-len(data) % 32) + weights)
    return path


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    lora = write_lora(tmp_path_factory.mktemp("lora") / "noise.gguf")
    command = [
        *(DIR / "llama/bin/llama-server", "--model", DIR / f"{SMALL.name}.gguf", "--threads", 1),
        *("--host", "127.0.0.1", "--port", PORT, "--ctx-size", 512, "--parallel", 1),
        *("--embeddings", "--pooling", "mean", "--ubatch-size", 64, "--metrics"),
        *("--lora-scaled", f"{lora}:0"),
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


@pytest.mark.parametrize("protocol", ["auto", "chat"])
async def test_an_adapter_is_a_model(engine, protocol):
    async with Engine(engine.model | {"protocol": protocol}, engine.running).client() as client:

        async def said(model):
            options = {"prompt": "One, two, three,", "temperature": 0, "max_tokens": 4}
            return (await client.completions.create(model=model, **options)).choices[0].text

        base = await said("demo")
        assert "four" in base and [card.id async for card in client.models.list()] == [
            "demo",
            "noise",
        ]
        assert await said("noise") != base == await said("demo")
