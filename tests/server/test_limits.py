import json
import resource
from pathlib import Path

import pytest
from openai import BadRequestError

from proxy.testing import ScriptedWorker
from tests.harness import ASK, clients, model_table, server, tool

MB = 2**20
CALL = {"id": "c", "function": {"name": "f"}}


def chat(**fields):
    return json.dumps({"model": "m", "messages": ASK} | fields).encode()


async def endless():
    for _ in range(100):
        yield b" " * MB


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="the memory cap needs Linux")
@pytest.mark.parametrize("http", ["hypercorn", "uvicorn"])
async def test_every_default_limit_holds_under_a_memory_cap(model, tmp_path, http):
    cases = [
        (b" " * (33 * MB), 413, "limits.body_mb"),
        (endless(), 413, "limits.body_mb"),
        (b'{"a":' + b"[" * 200 + b"]" * 200 + b"}", 400, "limits.nesting"),
        (b'{"a":' + b"[" * 900_000, 400, "limits.nesting"),
        (b'{"a":[' + b"{}," * 10_000_000 + b"{}]}", 400, "limits.values"),
        (chat(messages=ASK * 10_001), 400, "limits.messages"),
        (
            chat(messages=[{"role": "assistant", "tool_calls": [CALL] * 10_001}]),
            400,
            "limits.messages",
        ),
        (chat(tools=[tool(f"t{n}") for n in range(1025)]), 400, "limits.tools"),
        (chat(n=2**30), 400, "limits.n"),
        (chat(messages=[{"role": "user", "content": "x" * 30 * MB}]), 400, "context"),
    ]
    async with ScriptedWorker(model, "Noon.") as worker:
        config = f'[server]\nhttp = "{http}"\n' + model_table(worker, model)
        async with server(tmp_path, config=config) as served, clients(served.url, worker) as proxy:
            status = Path(f"/proc/{served.process.pid}/status").read_text()  # noqa: ASYNC240
            used = int(status.partition("VmData:")[2].split()[0]) * 1024
            resource.prlimit(served.process.pid, resource.RLIMIT_DATA, (used + 400 * MB,) * 2)
            for data, expected, cause in cases:
                headers = {"content-type": "application/json"}
                async with proxy.http.post("/v1/chat/completions", data=data, headers=headers) as r:
                    assert r.status == expected, cause
                    assert cause in (await r.json())["error"]["message"]
            with pytest.raises(BadRequestError, match="context"):
                await proxy.client.completions.create(model="m", prompt="x" * 30 * MB)
            assert (await proxy.chat()).choices[0].message.content == "Noon."
