"""What a supervised copy of the command is given: a socket, and a folder that all copies share."""

import asyncio
import json
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from pathlib import Path

from proxy.core.errors import ConfigError
from proxy.core.request import Json

FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SOCKET = "_PROXY_SOCKET"
_ANSWER_SECONDS = 5


def is_copy() -> bool:
    """It is known only until the socket is taken."""
    return SOCKET in os.environ


def inherited_socket() -> socket.socket | None:
    """The socket that a supervisor gave this process, if it has one."""
    if (descriptor := os.environ.pop(SOCKET, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    return socket.socket(fileno=int(descriptor))


def report(error: ConfigError) -> int:
    """Leave a start-up error for the supervisor, which shows it once for all copies."""
    Path(os.environ[FOLDER], f"{os.getpid()}.error").write_text(str(error), encoding="utf-8")
    return 2


@asynccontextmanager
async def answering(state: Callable[[], Json]) -> AsyncIterator[None]:
    """During the block, tell the other copies this one's state when they ask."""

    def answer(_: object, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(json.dumps(state()).encode())

    try:
        server = await asyncio.start_unix_server(answer, str(line(os.getpid())))
    except OSError:  # The folder's path is too long for a socket, so the others count one less.
        server = None
    try:
        yield
    finally:
        if server:
            server.close()


async def ask_the_others() -> list[Json]:
    """The state of each other copy that answers."""

    async def ask(path: Path) -> Json:
        async with asyncio.timeout(_ANSWER_SECONDS):
            reader, writer = await asyncio.open_unix_connection(str(path))
            with closing(writer):
                return dict(json.loads(await reader.read()))

    if FOLDER not in os.environ:
        return []
    own = line(os.getpid())
    others = sorted(set(own.parent.glob("*.sock")) - {own})
    answers = await asyncio.gather(*map(ask, others), return_exceptions=True)
    return [answer for answer in answers if isinstance(answer, dict)]


def line(pid: int) -> Path:
    """The socket on which a copy answers the others."""
    return Path(os.environ[FOLDER], f"{pid}.sock")
