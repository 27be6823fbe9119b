"""Starts each server on loopback, and reads its CPU time and memory from Linux."""

import asyncio
import json
import os
import re
import secrets
import shutil
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from huggingface_hub import snapshot_download

from benchmarks.overhead import work
from proxy.testing.model import TEMPLATE

TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
BASELINE = " of the baseline"
"""After a server's name, it makes the label of the same server in another checkout."""
_KEY = f"sk-{secrets.token_hex(32)}"
"""LiteLLM does not start without one."""
_UNFLUSHED = "[server]", "[server]\nflush_interval = 0"
_HEADERS = {"content-type": "application/json", "authorization": f"Bearer {_KEY}"}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def _family(pid: int) -> list[int]:
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += path.read_text().split()
    return [pid, *(each for child in children for each in _family(int(child)))]


def _pages(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1])


@dataclass
class Server:
    label: str
    pid: int
    http: aiohttp.ClientSession
    start_seconds: float = 0

    @property
    def name(self) -> str:
        return self.label.removesuffix(BASELINE)

    def cpu(self) -> float:
        """Seconds used by all threads, children included, but for an MCP server."""
        pids = [self.pid] if self.name == "mcp" else _family(self.pid)
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)

    def memory(self) -> float:
        """Resident MiB. Raises if the server has ended."""
        pages = _pages(self.pid)
        for child in _family(self.pid)[1:]:
            with suppress(OSError):  # It may have ended since it was listed.
                pages += _pages(child)
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def post(self, body: bytes) -> "aiohttp.client._RequestContextManager":
        return self.http.post("/v1/chat/completions", data=body, headers=_HEADERS)

    async def ask(self, body: bytes) -> bytes:
        async with self.post(body) as reply:
            return await reply.read()

    def verify(self, script: work.Script, reply: bytes) -> None:
        work.verify(script, reply, parsed=self.name != "relay")


class Bench:
    def __init__(self, folder: Path, peers: Path, baseline: Path | None = None) -> None:
        self.folder, self.peers, self.baseline = folder, peers, baseline
        self.grpc_port, self.http_port = free_port(), free_port()
        self.worker = f"127.0.0.1:{self.grpc_port}"
        self.upstream = f"http://127.0.0.1:{self.http_port}"
        self.lengths: dict[str, list[int]] = {}
        self.model = folder / "model"
        self.model.mkdir()
        names = ["tokenizer.json", "tokenizer_config.json"]
        source = Path(snapshot_download(TOKENIZER, allow_patterns=names))
        for name in names:
            shutil.copy(source / name, self.model)
        (self.model / "config.json").write_text('{"max_position_embeddings": 131072}')
        # The model's own template drops calls from history, which would spare SMG that work.
        # Given a thinking switch, SMG would take every reply for a thought.
        lines = [line for line in TEMPLATE.splitlines() if "enable_thinking" not in line]
        (self.model / "chat_template.jinja").write_text("\n".join(lines))

    @asynccontextmanager
    async def _process(self, name: str, command: list[object]) -> AsyncIterator[int]:
        log = self.folder / f"{name}.log"
        offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
        with log.open("wb") as out:
            process = await asyncio.create_subprocess_exec(
                *map(str, command), stdout=out, stderr=out, env=os.environ | offline
            )
        try:
            yield process.pid
        except (TimeoutError, FileNotFoundError):
            print(f"{name}: {log.read_text()[-2000:]}", file=sys.stderr)
            raise
        finally:
            for pid in _family(process.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, 9)
            await process.wait()

    @asynccontextmanager
    async def running_worker(self, stepped: bool = False) -> AsyncIterator[None]:
        command = [sys.executable, "-m", "benchmarks.overhead.worker", self.model]
        command += [self.grpc_port, self.http_port, *["stepped"] * stepped]
        self.lengths = {}
        async with (
            self._process("worker", [*command]),
            aiohttp.ClientSession(self.upstream) as http,
        ):
            async with asyncio.timeout(120):
                while not self.lengths:
                    await asyncio.sleep(0.1)
                    with suppress(aiohttp.ClientConnectionError):
                        self.lengths = await (await http.get("/lengths")).json()
            yield

    @asynccontextmanager
    async def running(self, label: str) -> AsyncIterator[Server]:
        """A server that has given its first right answer."""
        port, began = free_port(), time.monotonic()
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        async with (
            self._process(label, self._command(label, port)) as pid,
            aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as http,
        ):
            server = Server(label, pid, http)
            async with asyncio.timeout(180):
                while not server.start_seconds:
                    await asyncio.sleep(0.02)
                    server.memory()  # It raises if the process has ended.
                    with suppress(aiohttp.ClientError, AssertionError, KeyError):
                        server.verify(work.SHORT, await server.ask(work.request(work.SHORT)))
                        server.start_seconds = time.monotonic() - began
            yield server

    def _command(self, label: str, port: int) -> list[object]:
        name = label.removesuffix(BASELINE)
        listen = ["--host", "127.0.0.1", "--port", port]
        config = self.folder / f"{name}.config"
        if name == "relay":
            return [
                sys.executable,
                "-m",
                "benchmarks.overhead.relay",
                self.model,
                self.worker,
                port,
            ]
        if name == "smg":
            return [
                *(self.peers / "smg", "launch", *listen, "--worker-urls", f"grpc://{self.worker}"),
                *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
                *(
                    "--model-path",
                    self.model,
                    "--chat-template",
                    self.model / "chat_template.jinja",
                ),
                *("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"),
                *("--tokenizer-cache-enable-l0", "--tokenizer-cache-enable-l1"),
                *("--policy", "round_robin", "--log-level", "warn", "--disable-load-monitoring"),
            ]
        if name == "litellm":
            upstream = {"model": "openai/m", "api_base": f"{self.upstream}/v1", "api_key": "-"}
            models = [{"model_name": "m", "litellm_params": upstream}]
            config.write_text(
                json.dumps({"model_list": models, "general_settings": {"master_key": _KEY}})
            )
            return [self.peers / "litellm", *listen, "--config", config, "--telemetry", "False"]
        checkout = self.baseline if name != label else Path(__file__).parents[2]
        config.write_text(self._settings(name, checkout))
        python = checkout / ".venv/bin/python" if name != label else sys.executable
        # -P keeps the working folder's package from hiding the one that is installed.
        return [python, "-P", "-m", "proxy", *listen, "--config", config]

    def _settings(self, name: str, checkout: Path) -> str:
        model = f'name = "m"\ntokenizer = "{self.model}"\nworkers = ["grpc://{self.worker}"]\n'
        if name in ("tuned", "unflushed"):
            text = (checkout / "examples/tuned.toml").read_text()
            before, _, rest = text.partition('name = "qwen3"\n')
            text = before + model + rest.partition("\n")[2]
            unflushed = re.sub("flush_interval.*", "", text).replace(*_UNFLUSHED)
            return text if name == "tuned" else unflushed
        if name == "chat":
            model = f'name = "m"\nprotocol = "chat"\nworkers = ["{self.upstream}"]\n'
        return f"[[models]]\n{model}" + {
            "traced": f'[telemetry]\nendpoint = "{self.upstream}"',
            "mcp": '[mcp.servers.time]\ncommand = "mcp-server-time"\nrequired = true',
        }.get(name, "")
