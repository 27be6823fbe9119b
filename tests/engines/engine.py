"""Starts one real engine, and a proxy in front of it."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import grpc
import pytest
from openai import AsyncOpenAI
from smg_grpc_proto import vllm_engine_pb2, vllm_engine_pb2_grpc

from proxy.testing import running_proxy

ROOT = Path(__file__).parents[2]
DIR = Path(os.environ.get("ENGINES_DIR", ROOT / ".engines")).absolute()
LOCAL = ROOT / ".venv-local/bin"
TINY, SMALL, LARGE = (
    DIR / name for name in ("SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM3-3B")
)
TEMPLATE = ROOT / "proxy/local/tools.jinja"
CONTEXT = 2048

VLLM_SERVING = ("--served-model-name=smol", "--host=127.0.0.1", f"--max-model-len={CONTEXT}")
VLLM_ENGINE = ("--dtype=float32", "--max-num-seqs=8", "--enforce-eager")
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SMG_VLLM_SERVICER_KV_EVENTS": "0",
    "SMG_VLLM_SERVICER_WARMUP": "off",
}


@dataclass
class Engine:
    model: dict
    """The `[[models]]` table, without its name."""
    running: Callable[[], int] = field(repr=False)
    """Asks the engine itself how many requests it is working on."""

    tables: dict = field(default_factory=dict)
    endless: dict = field(default_factory=lambda: {"extra_body": {"ignore_eos": True}})
    """What makes a reply go on until `max_tokens`."""

    def tuned(self):
        """The same engine behind the fast profile."""
        return replace(self, tables={"server": {"profile": "fast", "flush_interval": 0.1}})

    @asynccontextmanager
    async def client(self, **tables):
        settings = {"models": [{"name": "demo"} | self.model]} | self.tables | tables
        async with (
            running_proxy(settings) as url,
            AsyncOpenAI(
                base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=1100
            ) as client,
        ):
            yield client

    async def until_running(self, count):
        # Far less time than the long generations take to end by themselves.
        async with asyncio.timeout(30):
            while await asyncio.to_thread(self.running) != count:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


def need(*paths):
    for path in paths:
        if not path.exists():
            pytest.skip(f"there is no {path}; see tests/engines/run")


def thinking_model():
    """A folder with the small model, and a template that has tools and, if asked, thoughts."""
    need(SMALL)
    folder = DIR / "SmolLM2-360M-Thinking"
    folder.mkdir(exist_ok=True)
    for path in SMALL.glob("*.*"):
        if path.is_file() and not (folder / path.name).exists():
            (folder / path.name).hardlink_to(path)
    content = "(message.content or '')"
    before, after = TEMPLATE.read_text().split(content)
    thought = (
        "('<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n'"
        " if message.reasoning_content else '')"
    )
    opening = (
        "{%- if add_generation_prompt -%}"
        "{{- '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' -}}"
        "{%- endif -%}"
    )
    (folder / "chat_template.jinja").write_text(f"{before}{thought} ~ {content}{after}{opening}")
    return folder


@contextmanager
def started(name, command, ready, **env):
    """Run `command` during the block, which begins once `ready()` stops raising."""
    need(*(part for part in command if isinstance(part, Path)))
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        pytest.skip("engines run only in a loopback-only namespace; use `make test-engines`")
    log = DIR / f"{name}.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(part) for part in command],
            env={"OMP_WAIT_POLICY": "PASSIVE"} | dict(os.environ) | env,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 900
        while True:
            with suppress(OSError, grpc.RpcError):
                ready()
                break
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"{name} did not start; {log} ends:\n{log.read_text()[-3000:]}")
            time.sleep(0.5)
        yield process
    finally:
        # Not by process group: vLLM's Rust frontend gives its engine another.
        for pid in [process.pid, *descendants(process.pid)]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.wait()


def descendants(pid):
    children = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            children += map(int, path.read_text().split())
    return [found for child in children for found in (child, *descendants(child))]


def fetch(port, path):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=60) as reply:
        return reply.read().decode()


def running_by_metrics(port):
    counts = re.findall(r"^vllm:num_requests_running\S* (\S+)", fetch(port, "/metrics"), re.M)
    return int(sum(map(float, counts)))


@contextmanager
def vllm_stub(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        yield vllm_engine_pb2_grpc.VllmEngineStub(channel)


def running_by_loads(port):
    with vllm_stub(port) as stub:
        loads = stub.GetLoads(vllm_engine_pb2.GetLoadsRequest(), timeout=60).loads
    return sum(load.num_running_reqs for load in loads)


@contextmanager
def embedded(model, port):
    command = [LOCAL / "python", "-m", "proxy.local", "--model", model, "--port", port]
    engine = Engine({"workers": [f"grpc://127.0.0.1:{port}"]}, lambda: running_by_loads(port))
    with started("embedded", command, engine.running):
        yield engine
