"""A proxy in this process that follows a file, and a small MCP server that tells its pid."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from proxy.config.files import noting
from proxy.config.load import read_file, validate
from proxy.server.reload import Reloader, Source
from proxy.server.service import Service
from proxy.server.serving import running
from proxy.server.sockets import bind, url
from tests.harness import eventually


def save(path, text):
    """Replace a file in one step."""
    path.with_suffix(".new").write_text(text)
    os.replace(path.with_suffix(".new"), path)


def models(model, *workers, name="m", more=""):
    urls = json.dumps([worker.url for worker in workers])
    return f'[[models]]\nname = "{name}"\nworkers = {urls}\ntokenizer = "{model}"\n{more}\n'


def mcp_server(label, more=""):
    """Its one tool has the server's label for a name."""
    script = Path(__file__).with_name("pid_server.py")
    return (
        f'[mcp.servers.{label}]\ncommand = "{sys.executable}"\nlegacy = true\n'
        f'args = ["-S", "{script}", "{label}"]\n{more}\n'
    )


async def text_of(chunks):
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])


async def until(condition):
    async def check():
        return condition()

    await eventually(check)


@dataclass
class Following:
    url: str
    path: Path
    service: Service
    reloader: Reloader

    async def after(self, change):
        """Why the reload that `change` leads to was refused, if it was."""
        before = self.reloader.last
        change()
        await until(lambda: self.reloader.last is not before)
        return self.reloader.last.error

    async def reload(self, text):
        save(self.path, text)
        return await self.after(self.reloader.ask)


@asynccontextmanager
async def following(folder, text=None, watch=0):
    path = folder / "proxy.toml"
    if text is not None:
        path.write_text(text)

    def load():
        values = {"store": {"path": "store.db"}} | read_file(path)
        usual = {"port": 0, "shutdown_timeout": 0, "watch_interval": watch}
        return validate(values | {"server": usual | values.get("server", {})}, folder)

    with noting({}) as files:
        settings = load()
    reloader = Reloader(Source(load, files))
    with bind(settings) as sock:
        async with running(settings, files, sock) as service:
            await until(lambda: all(model.ready for model in service.current.gateway.models))
            task = asyncio.create_task(reloader.run(service))
            try:
                yield Following(url(settings.server, sock), path, service, reloader)
            finally:
                task.cancel()
                await asyncio.wait([task])
