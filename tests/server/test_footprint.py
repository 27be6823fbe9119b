import re

from proxy.testing import ScriptedWorker
from tests.harness import clients, model_table, server

HEAVY = {"aiohttp", "huggingface_hub", "mcp", "opentelemetry.sdk", "redis", "tiktoken", "uvicorn"}
HEAVY |= {"proxy.cli.verify", "tqdm"}


async def test_a_plain_start_and_a_request_import_no_unused_heavy_library(model, tmp_path):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    async with (
        ScriptedWorker(model, "At noon.") as worker,
        server(tmp_path, config=model_table(worker, model), env=env) as served,
        clients(served.url, worker) as proxy,
    ):
        assert (await proxy.chat()).choices[0].message.content == "At noon."
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", served.log.read_text()))
    assert "tokenizers" in imported and not imported & HEAVY
