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
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import Process
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from proxy.mcp import framing
from proxy.mcp.intake import Intake

_GUARD = str(Path(__file__).with_name("guard.py"))
_EXIT_SECONDS = 2.0
_LAST_WORDS_SECONDS = 1.0
_LINES_AT_ONCE, _BYTES_AT_ONCE = 32, 2**16
_CLOSED = anyio.BrokenResourceError, anyio.ClosedResourceError, OSError


@asynccontextmanager
async def run_child(
    command: list[str], env: dict[str, str], cwd: Path, stderr: IO[Any], intake: Intake
) -> AsyncIterator[tuple[Any, Any]]:
    """Yields the streams of messages from the server and to it."""
    guarded = [sys.executable, "-I", "-S", _GUARD, str(os.getpid()), *command]
    sink, outbound = anyio.create_memory_object_stream[SessionMessage]()
    with sink, outbound:
        process = await anyio.open_process(
            guarded, env=env, cwd=cwd, stderr=stderr, start_new_session=True
        )
        try:
            async with (
                aclosing(_read(process, intake)) as source,
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(_write, process, outbound)
                yield source, sink
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await _stop(process)


async def _read(process: Process, intake: Intake) -> AsyncGenerator[SessionMessage]:
    assert process.stdout
    count = 0
    with suppress(*_CLOSED):
        async with aclosing(framing.lines(process.stdout, intake)) as lines:
            async for line in lines:
                with suppress(ValueError):  # Servers print banners too.
                    yield SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
                if (count := count + 1) % _LINES_AT_ONCE == 0:
                    await asyncio.sleep(0)


async def _write(process: Process, outbound: MemoryObjectReceiveStream[SessionMessage]) -> None:
    """While the pipe is full it takes no message, so a call that is given up stays unsent."""
    assert process.stdin and process.stdout
    with outbound, suppress(*_CLOSED):
        async for first in outbound:
            data = _line(first)
            with suppress(anyio.WouldBlock, anyio.EndOfStream):
                while len(data) < _BYTES_AT_ONCE:
                    data += _line(outbound.receive_nowait())
            await process.stdin.send(data)
        return
    # It may have answered earlier calls, but no answer will come to what it could not be sent.
    await asyncio.sleep(_LAST_WORDS_SECONDS)
    await process.stdout.aclose()


def _line(item: SessionMessage) -> bytes:
    return item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n"


async def _stop(process: Process) -> None:
    """Close its input, as the protocol asks, and end it if that does not."""
    assert process.stdin and process.stdout
    with anyio.move_on_after(_EXIT_SECONDS):
        with suppress(*_CLOSED):
            await process.stdin.aclose()
            async for _ in process.stdout:  # A full pipe would keep it from ending.
                pass
        await process.wait()
    if process.returncode is None:
        await terminate_posix_process_tree(process, _EXIT_SECONDS)
    with anyio.move_on_after(_EXIT_SECONDS), suppress(*_CLOSED):
        await process.aclose()
