"""A scripted worker behind the real proxy, in this process or as the real command."""

import asyncio
import json
import os
import socket
import ssl
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import openai
import openai.lib.streaming.chat
import trustme

from proxy.testing import ScriptedWorker, running_proxy
from tests.open_responses import checking_client

ROOT = Path(__file__).parent.parent
ASK = [{"role": "user", "content": "When is high water?"}]


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TIDE = tool("get_tide", port={"type": "string"})
WIND = tool("get_wind", port={"type": "string"})


def call(name, **arguments):
    """A call as the test model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat_bytes(fields, version=b"1.1", headers=b"", withheld=0):
    """A chat request for a raw socket. It announces `withheld` bytes more than it has."""
    body = json.dumps({"model": "m", "messages": ASK} | fields).encode()
    return (
        b"POST /v1/chat/completions HTTP/%b\r\nhost: localhost\r\n%b"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
        % (version, headers, len(body) + withheld, body)
    )


def certified(folder):
    """The `[server]` keys for TLS on 127.0.0.1, and a client's context that trusts them."""
    authority, trust, pem = trustme.CA(), ssl.create_default_context(), str(folder / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(trust)
    return {"cert_file": pem, "key_file": pem}, trust


@dataclass
class Stack:
    url: str
    worker: ScriptedWorker
    client: openai.AsyncOpenAI
    http: aiohttp.ClientSession

    async def chat(self, messages=ASK, **options):
        return await self.client.chat.completions.create(model="m", messages=messages, **options)

    async def streamed(self, messages=ASK, **options):
        """The same reply, added up from a stream by the SDK."""
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        async for chunk in await self.chat(messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot


@asynccontextmanager
async def clients(url, worker):
    async with (
        checking_client(url, "key") as client,
        aiohttp.ClientSession(url) as http,
    ):
        yield Stack(url, worker, client, http)


@asynccontextmanager
async def stack(model, *replies, respond=None, model_settings=None, **tables):
    """One model named `m`. `tables` are the other tables of the configuration."""
    async with ScriptedWorker(model, *replies, respond=respond) as worker:
        entry = {"name": "m", "workers": [worker.url], "tokenizer": str(model)}
        settings = {"models": [entry | (model_settings or {})], **tables}
        async with running_proxy(settings) as url, clients(url, worker) as ready:
            yield ready


async def eventually(check, seconds=60):
    """Wait until an async check gives something true, and return that."""
    async with asyncio.timeout(seconds):
        while True:
            with suppress(aiohttp.ClientConnectionError):
                if result := await check():
                    return result
            await asyncio.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


async def spawn(*arguments, env=None, cwd=None, stderr=asyncio.subprocess.PIPE):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", *map(str, arguments)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=stderr,
        env=os.environ | (env or {}),
        cwd=cwd,
    )


async def command(*arguments, **options):
    """Run the command to its end: its exit code, output and errors."""
    process = await spawn(*arguments, **options)
    try:
        out, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    return process.returncode, out.decode(), errors.decode()


@dataclass
class Server:
    url: str
    process: asyncio.subprocess.Process
    log: Path

    async def stop(self):
        """Send SIGTERM, and return the log's lines."""
        with suppress(ProcessLookupError):
            self.process.terminate()
        assert await self.process.wait() == 0, self.log.read_text()
        return [json.loads(line) for line in self.log.read_text().splitlines()]


@asynccontextmanager
async def server(folder, *arguments, config=None, env=None, wait="/ready"):
    """The real command, serving `config`, the text of a `proxy.toml`."""
    port = free_port()
    url, log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
    if config is not None:
        (folder / "proxy.toml").write_text(config)
        arguments = ("--config", folder / "proxy.toml", *arguments)
    with log.open("wb") as errors:
        process = await spawn(*arguments, "--port", port, env=env, stderr=errors)
    try:
        async with aiohttp.ClientSession(url) as http:

            async def up():
                assert process.returncode is None, log.read_text()
                async with http.get(wait) as reply:
                    return reply.ok

            await eventually(up)
        yield Server(url, process, log)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def model_table(worker, model):
    return f'[[models]]\nname = "m"\nworkers = ["{worker.url}"]\ntokenizer = "{model}"\n'
