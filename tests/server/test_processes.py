"""Two processes on one port. One test follows them through their life, since a start is costly."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from proxy.testing import Reply, ScriptedWorker
from tests.harness import clients, model_table, server
from tests.server.reloading import save, text_of, until
from tests.telemetry.test_metrics import scrape, value


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_they_reload_report_one_sum_are_replaced_and_end_together(model, tmp_path):
    def config(key, more=""):
        table = f'[server]\napi_keys = ["{key}"]\nworkers = 2\nwatch_interval = 0\n'
        return f"{more}\n{table}{model_table(worker, model)}"

    def lines(event):
        logged = map(json.loads, served.log.read_text().split("\n")[:-1])
        return [line for line in logged if line["event"] == event]

    def logged(event, count):
        return until(lambda: len(lines(event)) >= count)

    def sighup(text):
        save(tmp_path / "proxy.toml", text)
        served.process.send_signal(signal.SIGHUP)

    def children():
        pid = served.process.pid
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    async def ask_then_count():
        # Each request has a connection of its own, so both processes get some.
        for _ in range(12):
            await proxy.chat(extra_headers={"connection": "close"})
        return value(await scrape(proxy), "proxy_tokens_total", kind="output")

    held = Reply("High water", hold_at=4)
    async with (
        ScriptedWorker(model, held, respond=lambda _: "Noon.") as worker,
        server(tmp_path, config=config("key")) as served,
        clients(served.url, worker) as proxy,
    ):
        await logged("model ready", 2), await logged("listening", 2)
        stream = await proxy.chat(stream=True)
        good = config("next", 'limits.idle_timeout = 9\nlogging.levels.api = "error"')
        sighup(good)
        await logged("restart needed", 2)
        assert lines("restart needed")[0]["keys"] == ["limits.idle_timeout"]
        proxy.client.api_key = "next"
        assert await ask_then_count() == 12 * 6
        async with proxy.http.get("/status", headers={"x-api-key": "next"}) as reply:
            status = await reply.json()
        [listed] = status["models"]
        assert (status["processes"], listed["active"], len(listed["workers"])) == (2, 1, 1)
        held.release()
        assert await text_of(stream) == "High water"

        sighup(config("third", "limits.m = 1"))
        await logged("reload refused", 2)
        assert lines("reload refused")[0]["cause"].startswith("limits.m: unknown key")
        assert not lines("request")

        # A process that dies now cannot be replaced, which must not stop the other.
        os.kill(int(children()[0]), signal.SIGKILL)
        await logged("server process cannot start", 1)
        await proxy.chat()
        save(tmp_path / "proxy.toml", good)
        await logged("model ready", 3), await logged("listening", 3)
        assert await ask_then_count() == 25 * 6 + 11

        left = [Path(f"/proc/{child}/cmdline") for child in children()]
        served.process.kill()
        assert len(left) == 2
        await until(lambda: not any(path.exists() and path.read_bytes() for path in left))
        await served.process.communicate()
