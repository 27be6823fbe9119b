"""A local server's process, and the messages on its pipes. Importing this takes seconds.

The SDK's stdio transport reads the output itself, and so would let it past the `Intake`.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import Process
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from proxy.mcp import framing
from proxy.mcp.intake import Intake

_GUARD = str(Path(__file__).with_name("guard.py"))
_EXIT_SECONDS = 2.0
_CLOSED = anyio.BrokenResourceError, anyio.ClosedResourceError, OSError


@asynccontextmanager
async def run_child(
    command: list[str], env: dict[str, str], cwd: Path, stderr: IO[Any], intake: Intake
) -> AsyncIterator[tuple[Any, Any]]:
    """Yields the streams of messages from the server and to it."""
    inbound, source = anyio.create_memory_object_stream[SessionMessage]()
    sink, outbound = anyio.create_memory_object_stream[SessionMessage]()

    async def read() -> None:
        assert process.stdout
        with inbound, suppress(*_CLOSED):
            async with aclosing(framing.lines(process.stdout, intake)) as lines:
                async for line in lines:
                    with suppress(ValueError):  # Servers print banners too.
                        message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                        await inbound.send(SessionMessage(message))
                    await anyio.lowlevel.checkpoint()

    async def write() -> None:
        assert process.stdin
        with inbound, outbound, suppress(*_CLOSED):
            async for each in outbound:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await process.stdin.send(line.encode() + b"\n")

    guarded = [sys.executable, "-I", "-S", _GUARD, str(os.getpid()), *command]
    with inbound, source, sink, outbound:
        process = await anyio.open_process(
            guarded, env=env, cwd=cwd, stderr=stderr, start_new_session=True
        )
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read)
                tasks.start_soon(write)
                yield source, sink
                tasks.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await _stop(process)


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
