"""Kill and restart one of two workers under load, and check that no stream breaks."""

import argparse
import asyncio
import itertools
import json
import pkgutil
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from benchmarks.faults.processes import GROWTH, HANG, Child, free_ports, gauge, running, wait_for
from proxy import testing

TEXT = "abcdefghij"
"""One worker writes it in small letters, and the other in capitals."""
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
SECONDS = 10
"""For a reply. Slow, or a busy machine lets workers finish into buffers before the kill."""


class Load:
    """Clients that each stream one reply after another."""

    def __init__(self, session: aiohttp.ClientSession, constrained: bool) -> None:
        self._constrained = constrained
        self.session = session
        self.outcomes: Counter[str] = Counter()
        self.running = True
        self.restarted = False
        self._numbers = itertools.count()

    async def client(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while self.running:
            try:
                async with asyncio.timeout(HANG):
                    outcome = await self._stream()
            except (TimeoutError, aiohttp.ClientError) as error:
                outcome = f"FAULT {type(error).__name__}"
            self.outcomes[outcome] += 1

    async def _stream(self) -> str:
        question = f"Question {next(self._numbers)}" + ", in JSON" * self._constrained
        messages = [{"role": "user", "content": question}]
        body = {"model": "m", "messages": messages, "stream": True}
        if self._constrained:
            schema = {"name": "a", "schema": SCHEMA, "strict": True}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        thought, text, finish, late = "", "", None, self.restarted
        async with self.session.post("/v1/chat/completions", json=body) as response:
            if response.status != 200:
                return f"FAULT status {response.status}"
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if "error" in chunk:
                        return "broken"
                    (choice,) = chunk["choices"]
                    thought += choice["delta"].get("reasoning_content") or ""
                    text += choice["delta"].get("content") or ""
                    finish = choice["finish_reason"]
        letters = thought + json.loads(text)["a"] if self._constrained else text
        if finish != "stop" or letters.lower() != TEXT * (1 + self._constrained):
            return "FAULT wrong answer"
        return "returned" if late and letters.islower() else "completed"


async def cycle(
    session: aiohttp.ClientSession, victim: Child, options: argparse.Namespace
) -> dict[str, float]:
    def healthy() -> Awaitable[float]:
        return gauge(session, "proxy_worker_healthy")

    load, length, streams = Load(session, options.constrained), SECONDS, options.streams
    resumed = await gauge(session, "proxy_continuations_total")
    retries = await gauge(session, "proxy_worker_retries_total")
    async with asyncio.TaskGroup() as clients:
        for number in range(streams):
            clients.create_task(load.client(length * number / streams))
        await asyncio.sleep(1.2 * length)
        active = await gauge(session, "proxy_worker_active_requests")
        await victim.kill()
        ejection = await wait_for(healthy, 1)
        await asyncio.sleep(length / 2)
        load.restarted = True
        await victim.start()
        await wait_for(healthy, 2)
        await asyncio.sleep(length / 2)
        load.running = False
    outcomes = load.outcomes
    faults = {name: count for name, count in outcomes.items() if name.startswith("FAULT")}
    if faults:
        print(faults, file=sys.stderr)
    return {
        "open at kill": active,
        "completed": outcomes["completed"] + outcomes["returned"],
        "on the restarted worker": outcomes["returned"],
        "broken": outcomes["broken"],
        "went on elsewhere": await gauge(session, "proxy_continuations_total") - resumed,
        "retried": await gauge(session, "proxy_worker_retries_total") - retries,
        "other failures": sum(faults.values()),
        "ejected in s": ejection,
    }


@asynccontextmanager
async def deployment(folder: Path, kind: str) -> AsyncIterator[tuple[str, Child, Child]]:
    """The proxy's URL, its process, and that of the worker to kill."""
    model, (port, *ports) = testing.write_model(folder / "model"), free_ports(3)
    workers = [f"{pkgutil.resolve_name(kind).scheme}://127.0.0.1:{each}" for each in ports]
    (folder / "proxy.toml").write_text(
        f'[server]\nport = {port}\n[store]\npath = "store.db"\n'
        f'[[models]]\nname = "m"\ntokenizer = "model"\nworkers = {json.dumps(workers)}\n'
        "reply_cache_mb = 1\n"  # So that it is full after the first cycle, and is no leak.
    )
    commands = [
        ["-m", __name__, kind, str(model), x, str(at)] for x, at in zip("ab", ports, strict=True)
    ]
    async with running(folder, commands) as (proxy, victim, _):
        yield f"http://127.0.0.1:{port}", proxy, victim


async def measure(folder: Path, options: argparse.Namespace) -> bool:
    rows: list[dict[str, float]] = []
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with (
        deployment(folder, options.worker) as (url, proxy, victim),
        aiohttp.ClientSession(url, connector=connector) as session,
    ):
        await wait_for(lambda: gauge(session, "proxy_worker_healthy"), 2)
        for _ in range(options.cycles):
            row = await cycle(session, victim, options)
            # Idle connections to HTTP workers are kept for a few seconds.
            await asyncio.sleep(6)
            row["active after"] = await gauge(session, "proxy_worker_active_requests")
            row["MiB"], row["descriptors"] = proxy.usage()
            if not rows:
                print("|", " | ".join(row), "|\n" + "|---" * len(row) + "|")
            print(
                "|", " | ".join(f"{round(value, 2):g}" for value in row.values()), "|", flush=True
            )
            rows.append(row)
    first, last = rows[0], rows[-1]
    return (
        not any(row["broken"] or row["other failures"] or row["active after"] for row in rows)
        and all(row["went on elsewhere"] and row["on the restarted worker"] for row in rows)
        and last["MiB"] <= first["MiB"] * GROWTH
        # A health check may have its connection open.
        and last["descriptors"] <= first["descriptors"] + 3
    )


async def serve(kind: str, model: str, letter: str, port: str) -> None:
    text = TEXT if letter == "a" else TEXT.upper()

    def respond(request: testing.Received) -> testing.Reply:
        """The rest of the reply that the prompt has begun."""
        question, _, done = request.text.rpartition("assistant\n")
        output = f'<think>{text}</think>{{"a": "{text}"}}' if "in JSON" in question else text
        return testing.Reply(output[len(done) :], pace=SECONDS / len(worker.encode(output)))

    async with pkgutil.resolve_name(kind)(model, respond=respond, port=int(port)) as worker:
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
