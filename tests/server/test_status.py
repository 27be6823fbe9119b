import asyncio
import json
import re

import openai
import pytest
import trustme

from proxy.cli import main
from proxy.testing import Reply, ScriptedWorker
from tests.harness import clients, eventually, free_port
from tests.server.reloading import following, mcp_server, models


async def status(capsys, *arguments):
    """The command's exit code, and its lines cut into cells. Times are left out."""
    capsys.readouterr()
    code = await asyncio.to_thread(main, ["status", *map(str, arguments)])
    out, errors = capsys.readouterr()
    out = re.sub(r"(?m)^[\d-]+ [\d:]+ \[.*\n", "", out)  # The log of the proxy in this process.
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]+Z", "TIME", out + errors)
    return code, [re.split(r" {2,}", line) for line in text.splitlines()]


async def test_status_shows_what_is_busy_and_what_is_down(model, tmp_path, capsys):
    async def report(key="key"):
        async with proxy.http.get("/status", headers={"x-api-key": key}) as reply:
            return await reply.json() if reply.ok else reply.status

    async def settled():
        now = await report()
        states = [each["state"] for each in (*now["mcp_servers"], *now["models"][0]["workers"])]
        return now["models"][0]["queued"] and states == ["up", "down", "up", "down"]

    held, failing = Reply("High water", hold_at=4), Reply(refuse=500, message="engine\x1b[2J died")
    dead = f"grpc://127.0.0.1:{free_port()}"
    async with ScriptedWorker(model, failing, held, "Noon.") as worker:
        config = 'server.api_keys = ["key"]\n' + models(model, worker, more="pool.max_active = 1")
        config = config.replace(f'"{worker.url}"', f'"{worker.url}", "{dead}"')
        config += mcp_server("a") + '[mcp.servers.b]\ncommand = "./none"\n'
        async with following(tmp_path, config) as served, clients(served.url, worker) as proxy:
            assert await report("wrong") == 401
            with pytest.raises(openai.InternalServerError):
                await proxy.chat()
            here = "--config", served.path, "--port", served.url.rpartition(":")[2]
            _, lines = await status(capsys, *here)
            assert "TIME The worker failed: engine [2J died" in [line[-1] for line in lines]
            await proxy.chat(stream=True)
            waiting = asyncio.create_task(proxy.chat())
            await eventually(settled)
            # The requests stay with the model that this replaces, and are still counted.
            changed = config.replace("pool.max_active", "sampling.top_k = 5\npool.max_active")
            assert await served.reload("server.workers = 2\n" + changed) is None
            await eventually(settled)
            assert await served.reload("modles = 1\n" + config)

            code, lines = await status(capsys, *here)
            assert code == 1
            rows = {line[0]: line[1:] for line in lines}
            assert lines[1:4] == [
                ["last reload: refused at TIME"],
                ["", "modles: unknown key; did you mean models?"],
                ["", "a restart is needed for server.workers"],
            ]
            assert rows["m"] == ["ready", "qwen", "qwen3", "1/1", "1/1024", "-"]
            assert rows[worker.url] == ["m", "up", "vllm", "1", "-"]
            assert rows[dead][:4] == ["m", "down", "-", "0"] and rows[dead][4].startswith("TIME ")
            assert rows["a"] == ["up", "1", "0", "-"]
            assert rows["b"][0] == "down" and rows["b"][3] != "-"

            _, lines = await status(capsys, "--url", served.url + "/v1/", "--key", "key", "--json")
            assert json.loads("".join(map("".join, lines)))["models"][0]["queued"] == 1
            code, [[refusal]] = await status(capsys, "--config", served.path, "--url", served.url)
            assert code == 2 and "refused (401); pass --key" in refusal
            held.release()
            await waiting
    code, [[refusal]] = await status(capsys, *here)
    assert code == 2 and f"no proxy answers at {served.url}" in refusal


async def test_the_command_takes_a_certificate_and_a_callers_key_from_the_file(
    model, tmp_path, capsys
):
    def issue():
        pair = trustme.CA().issue_cert("proxy.example")
        pair.private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")

    issue()
    async with ScriptedWorker(model) as worker:
        config = '[server]\ncert_file = "tls.pem"\nkey_file = "tls.pem"\n' + models(model, worker)
        config += '[[callers]]\nname = "a"\napi_keys = ["a"]\nmodels = ["m"]\n'
        config += '[[callers]]\nname = "b"\napi_keys = ["b"]\n'
        async with following(tmp_path, config) as served:
            here = "--config", served.path, "--port", served.url.rpartition(":")[2]
            code, lines = await status(capsys, *here)
            assert (code, lines[1]) == (0, ["last reload: none"])
            code, [[refusal]] = await status(capsys, *here, "--key", "a")
            assert code == 2 and "refused (403)" in refusal
            issue()
            code, [[refusal]] = await status(capsys, *here)
            assert code == 2 and "CERTIFICATE_VERIFY_FAILED" in refusal
