"""The servers under test. None of them gets a request that could make it run an MCP tool.

An error never repeats a word of the command line but a checked URL, since any may be a key.
"""

import asyncio
import os
import re
import secrets
import tomllib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import TypeAdapter, ValidationError

from proxy.cli.verify.client import Client, Failed
from proxy.config.connection import VERSIONED, WorkerUrl
from proxy.config.mcp import McpLoopSettings
from proxy.config.server import ServerSettings
from proxy.config.settings import Settings
from proxy.config.store import StoreSettings
from proxy.core.errors import ConfigError, UnknownModel
from proxy.core.request import Caller, Json

_LOAD_SECONDS = 120
_PROBE = {
    "messages": [{"role": "user", "content": "Hello."}],
    "tool_choice": {"type": "function", "function": {"name": "absent"}},
    "max_tokens": 1,
}
"""A proxy refuses this before any worker is asked, and names the tools that it would add."""
_HAS_MCP = re.compile(r"not among the tools \((?!none\))|the MCP server .* is unavailable")


@dataclass(frozen=True, slots=True)
class Server:
    name: str
    url: str
    model: str | None = None
    key: str | None = field(default=None, repr=False)


def parse_server(flag: str, words: Sequence[str]) -> Server:
    """Read `URL [name=...] [model=...] [key_env=...]`."""
    try:
        url: str = TypeAdapter(WorkerUrl).validate_python(words[0])
    except ValidationError:
        url = ""
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"{flag} takes an http:// or https:// URL with no credentials or query")
    given = dict(word.partition("=")[::2] for word in words[1:])
    if given.keys() - {"name", "model", "key_env"} or not all(given.values()):
        raise ConfigError(f"{flag} takes one URL, then name=LABEL, model=NAME or key_env=VARIABLE")
    key = None
    if "key_env" in given:
        key = os.environ.get(given["key_env"], "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise ConfigError(f"{flag} {url}: key_env should name a variable that holds a key")
    name = given.get("name", url.partition("://")[2])
    return Server(name, url if VERSIONED.search(url) else f"{url}/v1", given.get("model"), key)


def amend(line: str, tables: Json) -> Json:
    """The tables of a configuration, with a line of TOML on top."""
    try:
        return dict(_merge(tables, tomllib.loads(line)))
    except tomllib.TOMLDecodeError:
        example = "middleware.tool_calls.repair=true"
        raise ConfigError(f"--with takes TOML, as in {example}; a string needs quotes") from None


def _merge(old: Any, new: Any) -> Any:
    match old, new:
        case dict(), dict():
            return old | {key: _merge(old.get(key), value) for key, value in new.items()}
        case list(), dict():  # `models.key` stands for that key of every model.
            return [_merge(each, new) for each in old]
    return new


@asynccontextmanager
async def own_proxy(label: str, settings: Settings, model: str | None) -> AsyncIterator[Server]:
    """Serve one model on a free loopback port, without MCP and without the operator's store."""
    from proxy.server.serving import serving
    from proxy.server.sockets import bind, url

    key = secrets.token_urlsafe()
    with TemporaryDirectory() as folder:
        kept = settings.server.model_dump(include={"http", "flush_interval", "keep_alive_interval"})
        private = {
            "server": ServerSettings(port=0, api_keys=(key,), shutdown_timeout=0, **kept),
            "callers": (),
            "store": StoreSettings(path=Path(folder, "store.db")),
            "middleware": settings.middleware.model_copy(
                update={"mcp": McpLoopSettings(enabled=False)}
            ),
        }
        settings = settings.model_copy(update=private)
        with bind(settings) as sock:
            async with serving(settings, sock) as gateway:
                name = model or settings.models[0].name
                try:
                    served = gateway.find(name, Caller())
                except UnknownModel:
                    names = ", ".join(gateway.names())
                    raise ConfigError(f"--model should be one of {names}") from None
                workers = await served.pool.status()
                if not any(worker.info for worker in workers):
                    raise ConfigError("\n".join(f"worker {x.name}: {x.error}" for x in workers))
                for _ in range(_LOAD_SECONDS * 20):
                    if served.ready or served.error:
                        break
                    await asyncio.sleep(0.05)
                if not served.ready:
                    raise ConfigError(served.error or f"{name!r} is not ready; try `proxy check`")
                yield Server(label, f"{url(settings.server, sock)}/v1", served.names[0], key)


async def prepare(server: Server, client: Client, compared: str | None) -> str:
    """See that a server answers and adds no MCP tools, and give the model to ask it for.

    `compared` is the first server's model, for the servers that stand beside it.
    """
    try:
        model = server.model or _choose(await client.models(), compared)
        try:
            await client.chat(_PROBE | {"model": model})
        except Failed as error:
            if _HAS_MCP.search(str(error)):
                raise Failed(
                    "this proxy adds MCP tools to every request, and would run them. "
                    "Pass its file with --config, which leaves them out"
                ) from None
            # Anything but a refusal of the probe itself leaves the question open.
            if error.status not in (400, 422, 500):
                raise
    except Failed as error:
        raise ConfigError(f"{server.url}: {str(error)!r}") from None
    return model


def _choose(listed: list[str], compared: str | None) -> str:
    if compared and compared in listed:
        return compared
    if len(listed) == 1 or (listed and compared is None):
        return listed[0]
    raise Failed(f"it lists {len(listed)} models; name one after the URL, as in model=NAME")
