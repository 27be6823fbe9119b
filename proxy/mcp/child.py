"""A local server's process, and the messages on its pipes. Importing this takes seconds.

The SDK's stdio transport reads the output itself, and so would let it past the `Intake`. It also
passes one message at a time between tasks. Here the calls that start together go out together, and
so do their results, which makes all the work that follows much cheaper.
"""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import ObjectSendStream, Process
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from proxy.mcp import framing
from proxy.mcp.intake import Intake

_GUARD = str(Path(__file__).with_name("guard.py"))
_EXIT_SECONDS = 2.0
_LINES_AT_ONCE = 32
_CLOSED = anyio.BrokenResourceError, anyio.ClosedResourceError, OSError


@asynccontextmanager
async def run_child(
    command: list[str], env: dict[str, str], cwd: Path, stderr: IO[Any], intake: Intake
) -> AsyncIterator[tuple[Any, Any]]:
    """Yields the streams of messages from the server and to it."""
    guarded = [sys.executable, "-I", "-S", _GUARD, str(os.getpid()), *command]
    process = await anyio.open_process(
        guarded, env=env, cwd=cwd, stderr=stderr, start_new_session=True
    )
    try:
        async with aclosing(_output(process, intake)) as source:
            yield source, _Input(process)
    finally:
        with anyio.CancelScope(shield=True):
            await _stop(process)


async def _output(process: Process, intake: Intake) -> AsyncGenerator[SessionMessage]:
    assert process.stdout
    count = 0
    with suppress(*_CLOSED):
        async with aclosing(framing.lines(process.stdout, intake)) as lines:
            async for line in lines:
                with suppress(ValueError):  # Servers print banners too.
                    yield SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
                if (count := count + 1) % _LINES_AT_ONCE == 0:
                    await asyncio.sleep(0)


@dataclass
class _Input(ObjectSendStream[SessionMessage]):
    process: Process

    async def send(self, item: SessionMessage) -> None:
        assert self.process.stdin and self.process.stdout
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        try:
            # First wait for room, so that a call which is given up meanwhile stays unsent.
            await self.process.stdin.send(b"")
            await self.process.stdin.send(line.encode() + b"\n")
        except _CLOSED:
            await self.process.stdout.aclose()  # No answer will come to what it could not be sent.
            raise anyio.BrokenResourceError from None

    async def aclose(self) -> None:
        """`run_child` closes the pipe."""


async def _stop(process: Process) -> None:
    """Close its input, as the protocol asks, and end it if that does not."""
    assert process.stdin and process.stdout
    with anyio.move_on_after(_EXIT_SECONDS), suppress(*_CLOSED):
        await process.stdin.aclose()
        async for _ in process.stdout:  # A full pipe would keep it from ending.
            pass
        await process.wait()
    if process.returncode is None:
        await terminate_posix_process_tree(process, _EXIT_SECONDS)
    with anyio.move_on_after(_EXIT_SECONDS), suppress(*_CLOSED):
        await process.aclose()
