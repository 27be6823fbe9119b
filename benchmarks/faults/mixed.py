"""Mixed traffic with bad inputs, worker kills and reloads among it, under a cap on memory."""

import argparse
import asyncio
import itertools
import json
import os
import re
import signal
import sys
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import aiohttp
import openai

from benchmarks.faults import inputs, model, witness
from benchmarks.faults.client import Client
from benchmarks.faults.processes import (
    GROWTH,
    Child,
    free_ports,
    gauge,
    resident,
    running,
    wait_for,
)
from benchmarks.faults.traffic import Traffic
from tests.images.seeing import vision_model
from tests.mcp.raw import raw_server
from tests.mcp.servers import Harbour

CAP, OWN_CAP = 1024, 3072
"""MiB for the proxy, and for the benchmark's clients and workers together."""
STALL = 0.25
WARM = 300
"""Seconds. In a shorter run the caches are still filling."""
KILL_EVERY, RELOAD_EVERY = 20, 15


@dataclass
class Sent:
    """One input, each time that it was sent."""

    spans: list[tuple[float, float]] = field(default_factory=list)
    outcomes: set[str] = field(default_factory=set)


class Run:
    def __init__(self, folder: Path, client: Client, children: list[Child]) -> None:
        self._folder, self._client = folder, client
        self._proxy, *self._others = children
        self._workers, self._witness = self._others[:2], self._others[-1]
        self._began = time.monotonic()
        self.sent: dict[str, Sent] = {}
        self.memory: list[tuple[float, float, float, int]] = []
        """A moment, the MiB then, the peak since the moment before, and the open descriptors."""
        self.kills = self.reloads = self.own_peak = 0

    async def healthy(self) -> None:
        await wait_for(
            lambda: gauge(self._client.session, "proxy_worker_healthy"), witness.WORKERS, 1
        )

    async def send(self, only: str, seconds: float) -> None:
        chosen = [each for each in inputs.catalogue().items() if re.search(only, each[0])]
        for name, send in itertools.cycle(chosen) if seconds else chosen:
            began, sent = time.monotonic(), self.sent.setdefault(name, Sent())
            sent.outcomes.add(told := await self._client.judge(name, send(self._client)))
            await asyncio.sleep(0.2)  # Freeing what it took is part of its cost.
            sent.spans.append((began, time.monotonic()))
            print(f"{began - self._began:4.0f} s  {name}: {told}", file=sys.stderr)
            if self.crashed or (0 < seconds < time.monotonic() - self._began):
                return

    @property
    def crashed(self) -> bool:
        return self._proxy.process.returncode is not None

    async def cap(self) -> None:
        """As a container's limit does, it kills the proxy that goes beyond."""
        helpers = 0.0
        while not self.crashed:
            with suppress(OSError):  # It has just ended.
                (size, descriptors), peak = self._proxy.usage(), self._proxy.take_peak()
                helpers = helpers if len(self.memory) % 8 else self._proxy.helpers()
                peak += helpers
                self.memory.append((time.monotonic(), size, peak, descriptors))
                if peak > CAP:
                    await self._proxy.kill()
            own = sum(map(resident, [os.getpid(), *(x.process.pid for x in self._others)]))
            self.own_peak = max(self.own_peak, round(own))
            if own > OWN_CAP:
                raise MemoryError(f"The benchmark itself takes {own:.0f} MiB.")
            await asyncio.sleep(0.25)

    async def kill(self) -> None:
        for victim in itertools.cycle(self._workers):
            await asyncio.sleep(KILL_EVERY)
            await victim.kill()
            self.kills += 1
            await asyncio.sleep(2)
            await victim.start()
            await self.healthy()

    async def reload(self) -> None:
        """Every other reload changes the model's table, which loads the model afresh."""
        file = self._folder / "proxy.toml"
        settings = file.read_text()
        while not self.crashed:
            file.write_text(settings.replace("_mb = 4", f"_mb = {4 + self.reloads // 2 % 2}"))
            self._proxy.process.send_signal(signal.SIGHUP)
            self.reloads += 1
            await asyncio.sleep(RELOAD_EVERY)

    def report_inputs(self) -> list[str]:
        lines = (self._folder / "stalls").read_text().splitlines()
        stalls = [(*map(float, line.split()),) for line in lines]
        whole = Sent([(self._began, time.monotonic())])
        heads = "Input", "Sent", "Answer", "Delay, ms", "On a core", "Stall", "Peak, MiB"
        print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
        problems = ["the witness has stopped"] * (self._witness.process.returncode is not None)
        for name, sent in (self.sent | {"The whole run": whole}).items():
            _, *delays = _most(stalls, sent.spans)
            cells = name, len(sent.spans), " ".join(sorted(sent.outcomes))
            figures = *(1000 * x for x in delays), _most(self.memory, sent.spans)[2]
            print("|", " | ".join([*map(str, cells), *(f"{x:.0f}" for x in figures)]), "|")
            problems += [f"{name}: a stall of {delays[-1]:.2f} s"] * (delays[-1] > STALL)
        return problems

    def report_memory(self) -> list[str]:
        """The inputs make peaks, so a leak shows in the lowest readings."""
        size = -(-len(self.memory) // 10)
        tenths = [self.memory[at : at + size] for at in range(0, len(self.memory), size)]
        print("\n| Until, s | Least MiB | Median | Peak | Descriptors |\n" + "|---" * 5 + "|")
        least = []
        for moments, readings, peaks, files in (zip(*tenth, strict=True) for tenth in tenths):
            least.append(min(readings))
            row = moments[-1] - self._began, least[-1], median(readings), max(peaks), min(files)
            print("|", " | ".join(f"{value:.0f}" for value in row), "|")
        warm = self.memory[-1][0] - self._began > WARM
        grown = warm and min(least[-3:]) > GROWTH * max(least[2:5])
        return ["memory has grown"] * grown


def _most(rows: list[tuple[float, ...]], spans: list[tuple[float, float]]) -> list[float]:
    """Each column's largest value, among the rows whose moment is in one of the spans."""
    inside = (row for row in rows if any(began <= row[0] <= end for began, end in spans))
    return [max(column) for column in zip((0, 0, 0, 0), *inside, strict=True)]


def configure(folder: Path, servers: dict[str, dict], fast: bool) -> tuple[str, list[list[str]]]:
    """The proxy's URL, and the workers' commands, of which the last is the witness's beginning.
    The caches are small, so that they fill early."""
    port, one, other, chat, steady = free_ports(5)
    files = str(vision_model(folder / "model", context_length=2**20))
    tables = {
        "server": {"port": port, "watch_interval": 0, "profile": "fast" if fast else "default"},
        "store": {"path": "store.db"},
        "[models]": {"name": "m", "tokenizer": "model", "reply_cache_mb": 4, "token_cache_mb": 4}
        | {"workers": [f"grpc://127.0.0.1:{each}" for each in (one, other)]},
        "[ models]": {"name": "upstream", "workers": [f"http://127.0.0.1:{chat}"]}
        | {"protocol": "chat"},
        "[  models]": {"name": witness.MODEL, "tokenizer": "model", "reply_cache_mb": 1}
        | {"workers": [f"grpc://127.0.0.1:{steady}"]},
        **{f"mcp.servers.{x}": table | {"attach": "on_request"} for x, table in servers.items()},
    }
    with (folder / "proxy.toml").open("w") as file:
        for name, table in tables.items():
            lines = (f"{key} = {json.dumps(value)}" for key, value in table.items())
            print(f"[{name}]", *lines, sep="\n", file=file)
    arguments = [str(one)], [str(other)], [str(chat), "chat"]
    url, commands = (
        f"http://127.0.0.1:{port}",
        [["-m", model.__name__, files, *x] for x in arguments],
    )
    return url, [*commands, ["-m", witness.__name__, files, str(steady), url]]


async def measure(folder: Path, options: argparse.Namespace) -> bool:
    async with AsyncExitStack() as stack:
        harbour = stack.enter_context(Harbour(folder).serving())
        servers = {"harbour": harbour.table(), "raw": stack.enter_context(raw_server("stdio"))}
        url, (*commands, watch) = configure(folder, servers, options.fast)
        children = await stack.enter_async_context(running(folder, commands))
        watch += [str(children[0].process.pid), f"{folder}/stalls"]
        children.append(Child(watch, folder / "witness.log"))
        await children[-1].start()
        stack.push_async_callback(children[-1].kill)
        connector = aiohttp.TCPConnector(limit=0)
        session = await stack.enter_async_context(aiohttp.ClientSession(url, connector=connector))
        gpt = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="bench", timeout=10, max_retries=9)
        client = Client(session, url)
        traffic = Traffic(client, harbour, await stack.enter_async_context(gpt))
        await wait_for(lambda: gauge(session, "proxy_worker_healthy"), witness.WORKERS)
        run = Run(folder, client, children)
        async with asyncio.TaskGroup() as group:
            chores = [run.cap] if options.alone else [run.cap, run.kill, run.reload]
            tasks = [group.create_task(chore()) for chore in chores]
            working = [] if options.alone else [group.create_task(traffic.run(options.streams))]
            await run.send(options.only, options.seconds)
            traffic.running = False
            for task in tasks + working * run.crashed:
                task.cancel()
        problems = run.report_inputs() + run.report_memory() + list(client.faults)[:40]
        crashed = run.crashed
    calls = Counter((folder / "journal").read_text().splitlines())
    log = children[0].log.read_text()
    totals = {
        "crashes": int(crashed) + log.count("request failed unexpectedly"),
        "wrong or cut-short successes": sum(n for x, n in client.outcomes.items() if "wrong" in x),
        "other failures": sum(n for x, n in client.outcomes.items() if "failed" in x),
        "refused reloads": log.count("reload refused"),
        "repeated tool calls": calls.total() - len(calls),
    }
    done = {x: n for (x, how), n in client.outcomes.items() if how == "ok" and x not in run.sent}
    done |= {"tool calls": len(calls), "results reused": log.count("mcp result reused")}
    done |= {"kills": run.kills, "reloads": log.count("reloaded")}
    done |= {"inputs": f"{len(run.sent)} of {len(inputs.catalogue())}"}
    done |= {"unknown outcomes": traffic.unknown, "the benchmark's own MiB": run.own_peak}
    print("", *(f"{name}: {count}" for name, count in (done | totals).items()), *problems, sep="\n")
    if totals["crashes"]:
        print(log[max(log.find("request failed unexpectedly"), 0) or -4000 :][:4000])
    return not (problems or any(totals.values()))
