"""Real MCP servers for tests."""

import asyncio
import socket
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest

from proxy.config.mcp import McpSettings
from proxy.core.request import Caller, Mcp, Request
from proxy.mcp import Hub
from tests.harness import eventually, free_port

HERE = Path(__file__).parent


def old(*flags, **keys):
    """The table of an `old_server.py`."""
    return {"command": sys.executable, "args": ["-S", str(HERE / "old_server.py"), *flags]} | keys


def key():
    return uuid.uuid4().hex[:12]


class Harbour:
    """An `sdk_server.py`, and what its tools have done."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.args = [str(HERE / "sdk_server.py"), str(folder)]
        (folder / "journal").touch()

    def table(self, transport="http", **keys):
        place = {
            "stdio": {"command": sys.executable, "args": self.args},
            "http": {"url": f"{self.url}/mcp"},
            "old-http": {"url": f"{self.url}/mcp", "legacy": True},
            "sse": {"url": f"{self.url}/sse"},
        }
        return place[transport] | {"required": True} | keys

    @contextmanager
    def serving(self):
        with subprocess.Popen([sys.executable, *self.args, str(self.port)]) as process:
            try:
                while process.poll() is None:
                    with socket.socket() as probe:
                        if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                            break
                    time.sleep(0.05)
                yield self
            finally:
                process.kill()

    def count(self, line):
        return (self.folder / "journal").read_text().splitlines().count(line)

    async def noted(self, line):
        await eventually(lambda: asyncio.to_thread(self.count, line))

    def release(self, key):
        (self.folder / key).touch()


@pytest.fixture(scope="session")
def harbour(tmp_path_factory):
    with Harbour(tmp_path_factory.mktemp("harbour")).serving() as running:
        yield running


@asynccontextmanager
async def running_hub(allowed_urls=(), **servers):
    hub = Hub(McpSettings(servers=servers, allowed_urls=allowed_urls))
    try:
        await hub.start()
        yield hub
    finally:
        await hub.aclose()


async def offer(hub, *sources, caller=None, tools=(), can_ask=False):
    mcp = Mcp(sources, can_ask=can_ask)
    return await hub.offer(Request("r", "m", tools=tools, mcp=mcp, caller=caller or Caller()))


async def run(hub, tool, /, seconds=60, **arguments):
    async def offered():
        return (await offer(hub)).offered.get(tool)

    return await hub.call(await eventually(offered), arguments, seconds)
