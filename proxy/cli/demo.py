"""`proxy demo`: a real model, the proxy and a real MCP server answer one question over HTTP.

Both children exit when their standard input closes, so neither outlives the demo, however it ends.
"""

import asyncio
import json
import shlex
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from huggingface_hub.constants import HF_HUB_CACHE

from proxy.config.load import validate
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.local import DEFAULT_MODEL, require_extra
from proxy.server.serving import serving
from proxy.server.sockets import bind, url
from proxy.telemetry import logs

QUESTION = "What time is it in Tokyo?"
NEXT_QUESTION = "What time is it in London?"

# A tiny model needs one tool, a forced first call, and then a round in which it cannot call.
MCP: Json = {
    "middleware": {"mcp": {"max_rounds": 1}},
    "mcp": {
        "servers": {
            "time": {
                "command": sys.executable,
                "args": ["-m", "mcp_server_time", "--local-timezone", "UTC"],
                "allow": ["get_current_time"],
                "attach": "always",
                "required": True,
            }
        }
    },
}


def run(model: str | None, port: int | None) -> int:
    require_extra("mcp_server_time")
    try:
        return asyncio.run(_demo(model or DEFAULT_MODEL, port))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM


def request(question: str, model: str = DEFAULT_MODEL) -> Json:
    return {
        "model": "demo",
        "messages": [{"role": "user", "content": question}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 200 if model == DEFAULT_MODEL else 1500,  # Another may think first.
    }


async def _demo(model: str, port: int | None) -> int:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    # Bound first, so that a port in use is reported before any download.
    with TemporaryDirectory() as folder, _listener(port, folder) as sock:
        size = " (0.7 GB)" if model == DEFAULT_MODEL else ""
        on_disk = await asyncio.to_thread(Path(model).is_dir)
        note = "" if on_disk else f" The first run downloads it{size}."
        _say(f"Loading {model} on the CPU.{note}\n")
        async with _worker(model) as worker:
            settings = _settings(worker, port, folder)
            logs.configure(settings.logging)
            _say("Starting the proxy and mcp-server-time.\n\n")
            async with serving(settings, sock) as gateway:
                while not gateway.models[0].ready:
                    if (await asyncio.wait([gateway.failure], timeout=0.05))[0]:
                        raise gateway.failure.result()
                endpoint = url(settings.server, sock) + "/v1/chat/completions"
                if model == DEFAULT_MODEL:
                    _say("This model is tiny: it shows the plumbing, not a capable agent.\n")
                _say("The first call is forced; the model writes its arguments and the answer.\n")
                if failure := await _ask(endpoint, model):
                    print(f"proxy: the demo failed: {failure}", file=sys.stderr)
                    return 1
                if sys.stdout.isatty():
                    body = shlex.quote(json.dumps(request(NEXT_QUESTION, model)))
                    _say(
                        "\nStill serving; Ctrl-C stops. From another terminal, try:\n\n"
                        f"curl {endpoint} -H 'Content-Type: application/json' -d {body}\n"
                    )
                    with suppress(asyncio.CancelledError):
                        await asyncio.Event().wait()
    return 0


def _settings(worker: str, port: int | None, folder: str) -> Settings:
    values = {
        "server": {"shutdown_timeout": 0} | ({} if port is None else {"port": port}),
        "models": [{"name": "demo", "workers": [worker]}],
        "store": {"path": "store.db"},
        "logging": {"level": "warning"},
    }
    return validate(values | MCP, Path(folder))


def _listener(port: int | None, folder: str) -> socket.socket:
    settings = _settings("grpc://127.0.0.1:50051", port, folder)
    with suppress(ConfigError):
        return bind(settings)
    return bind(settings, port or 0)  # A port that was asked for fails again, and says why.


@asynccontextmanager
async def _worker(model: str) -> AsyncIterator[str]:
    """Run the embedded worker, and give its URL. Its progress and errors go to standard error."""
    flags = f"--model={model}", "--port=0", "--exit-with-stdin"
    worker = await asyncio.create_subprocess_exec(
        *(sys.executable, "-Pm", "proxy.local", *flags),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,  # Ctrl-C reaches the demo alone, which stops things in order.
    )
    progress = asyncio.create_task(_log_progress(model))
    try:
        assert worker.stdout
        async for line in worker.stdout:
            if line.startswith(b"grpc://"):
                break
        else:
            raise ConfigError(f"the worker exited with status {await worker.wait()}")
        progress.cancel()
        yield line.decode().strip()
    finally:
        progress.cancel()
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.wait()


async def _log_progress(model: str) -> None:
    """On a terminal the worker draws progress bars; a log gets plain lines."""
    cache = Path(HF_HUB_CACHE, "models--" + model.replace("/", "--"), "blobs")
    while not sys.stderr.isatty():
        await asyncio.sleep(5)
        size = 0
        with suppress(OSError):  # Not a hub model, not begun, or a file was renamed meanwhile.
            size = await asyncio.to_thread(lambda: sum(x.stat().st_size for x in cache.iterdir()))
        _say(f"  loading; {size / 1e6:.0f} MB downloaded\n" if size else "  loading\n")


async def _ask(endpoint: str, model: str) -> str | None:
    """Show the reply as it streams. Return what went wrong, if anything."""
    labels = ["Question"]
    _say(f"\n{labels[0]:10}{QUESTION}")
    body = request(QUESTION, model) | {"stream": True}
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http,
            http.post(endpoint, json=body) as response,
        ):
            if not response.ok:
                return str((await response.json())["error"]["message"])
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    return str(chunk["error"]["message"])
                for label, text in (x for one in chunk["choices"] for x in _parts(one["delta"])):
                    if text and label != labels[-1]:
                        labels.append(label)
                        _say(f"\n{label:10}")
                    _say((text or "").replace("\n", "\n" + " " * 10))
    except aiohttp.ClientError as error:
        return str(error)
    finally:
        _say("\n")
    missing = [part.lower() for part in ("Result", "Answer") if part not in labels]
    return f"the reply has no {missing[0]}; try another --model" if missing else None


def _parts(delta: Json) -> Iterator[tuple[str, str | None]]:
    yield "Thought", delta.get("reasoning_content")
    for call in delta.get("mcp_calls", ()):
        if "name" in call:
            yield "Call", f"{call['name']} {call['arguments']}"
        yield "Error" if call.get("is_error") else "Result", call.get("output")
    yield "Answer", delta.get("content")


def _say(text: str) -> None:
    print(text, end="", flush=True)
