"""Reloads the real command many times under load, and reports failures, pauses and memory.

    python -m benchmarks.reloads [--reloads 100] [--streams 16] [--http uvicorn]

Each reload rotates a key and adds or removes a worker. Every fifth also replaces the model, and
every tenth an MCP server. It needs Linux, and exits with 1 if a request or a reload fails.
"""

import argparse
import asyncio
import gc
import json
import signal
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from proxy.testing import Reply, ScriptedWorker, write_model
from tests.harness import server
from tests.server.reloading import mcp_server, models, save, until

TEXT = "High water is at noon."


def configuration(turn, model, workers, http):
    keys = json.dumps(["steady", f"key-{turn}"])
    text = f'[server]\nhttp = "{http}"\nwatch_interval = 0\napi_keys = {keys}\n'
    text += '[store]\npath = "store.db"\n[logging.levels]\napi = "warning"\n'
    text += models(model, *workers[: 1 + turn % 2], more=f"sampling.top_k = {1 + turn // 5}")
    return text + mcp_server("tool", f'env.TURN = "{turn // 10}"')


def footprint(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    megabytes = int(status.partition("VmRSS:")[2].split()[0]) / 1024
    return f"{megabytes:.1f} MiB, {len(list(Path(f'/proc/{pid}/fd').iterdir()))} descriptors"


async def stream_for_ever(http, outcomes, pauses):
    body = {"model": "m", "messages": [{"role": "user", "content": "When?"}], "stream": True}
    while True:
        text, last = "", None
        try:
            async with http.post("/v1/chat/completions", json=body) as reply:
                async for line in reply.content:
                    if line.startswith(b"data: {"):
                        pauses.append(time.monotonic() - (last or time.monotonic()))
                        last = time.monotonic()
                        text += json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
        except (aiohttp.ClientError, KeyError):
            text = ""
        outcomes["whole" if text == TEXT else "failed"] += 1


async def run(options, folder):
    def reloads():
        lines = map(json.loads, served.log.read_text().split("\n")[:-1])
        return [line for line in lines if line["event"] in ("reloaded", "reload refused")]

    model, outcomes, pauses = write_model(folder / "model"), Counter(), []
    async with (
        ScriptedWorker(model, respond=lambda _: Reply(TEXT, pace=0.02)) as one,
        ScriptedWorker(model, respond=lambda _: Reply(TEXT, pace=0.02)) as two,
        server(folder, config=configuration(0, model, [one, two], options.http)) as served,
        aiohttp.ClientSession(served.url, headers={"x-api-key": "steady"}) as http,
    ):
        load = [
            asyncio.create_task(stream_for_ever(http, outcomes, pauses))
            for _ in range(options.streams)
        ]
        for turn in range(1, options.reloads + 1):
            save(folder / "proxy.toml", configuration(turn, model, [one, two], options.http))
            served.process.send_signal(signal.SIGHUP)
            await until(lambda turn=turn: len(reloads()) == turn)
            await asyncio.sleep(0.2)
            if turn % max(options.reloads // 10, 1) == 0:
                await asyncio.sleep(1)  # The older configurations finish their streams.
                print(f"after {turn:4} reloads: {footprint(served.process.pid)}", flush=True)
        for task in load:
            task.cancel()
        await asyncio.wait(load)
        await served.stop()
    seconds = [line["seconds"] for line in reloads() if line["event"] == "reloaded"]
    print(f"{len(seconds)} reloads applied, in a median of {statistics.median(seconds):.3f} s")
    print(f"{outcomes['whole']} streams whole, {outcomes['failed']} failed")
    print(f"longest pause between tokens, which are 0.02 s apart: {max(pauses):.2f} s")
    return bool(outcomes["failed"]) or len(seconds) < options.reloads


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--reloads", type=int, default=100)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--http", choices=["hypercorn", "uvicorn"], default="hypercorn")
    gc.freeze()  # A collection in this process would count as a pause of the proxy.
    with TemporaryDirectory() as folder:
        return asyncio.run(run(parser.parse_args(), Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
