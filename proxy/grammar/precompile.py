"""Compiling each new tag with xgrammar before a worker does.

The compiler is native code that can crash or run for minutes, so it runs in a child process, one
tag at a time. A tag that kills the child is refused, and the next one starts a new child.
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import structlog

from proxy.core.errors import Overloaded
from proxy.store.cache import Cache

log = structlog.get_logger(__name__)

_CHILD = Path(__file__).with_name("precompile_child.py")
_WAIT = 60


class Precompiler:
    def __init__(self, seconds: float) -> None:
        """A tag may take `seconds` of processor time, so that a busy machine refuses no more."""
        self._seconds = seconds
        self._verdicts: Cache[str] = Cache("compiled_grammars")
        self._turn = asyncio.Lock()
        self._child: asyncio.subprocess.Process | None = None
        self._working = True

    async def fault(self, tag: str) -> str:
        """Why xgrammar refuses this tag; empty if it does not."""
        line = tag.encode() + b"\n"
        try:
            async with asyncio.timeout(_WAIT + self._seconds), self._turn:
                if (verdict := self._verdicts.get(line)) is None:
                    verdict = await self._ask(line)
                    self._verdicts.put(line, verdict, len(verdict))
        except TimeoutError:
            raise Overloaded("Too many new grammars are waiting to be compiled.") from None
        return verdict

    async def aclose(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(ProcessLookupError):
                child.kill()
            await child.communicate()

    async def _ask(self, line: bytes) -> str:
        try:
            if self._working and (self._child is None or self._child.returncode is not None):
                await self._start()
            if self._child is None:
                return ""
            assert self._child.stdin and self._child.stdout
            self._child.stdin.write(line)
            if answer := await self._child.stdout.readline():
                return msgspec.json.decode(answer, type=str)
        except asyncio.CancelledError:
            await self.aclose()  # Its late answer would be taken for the next tag's.
            raise
        await self.aclose()
        return f"the compiler crashed, or needed more than {self._seconds:g} seconds"

    async def _start(self) -> None:
        pipe, quiet = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
        with suppress(OSError):
            self._child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", _CHILD, str(self._seconds)),
                stdin=pipe,
                stdout=pipe,
                stderr=quiet,  # The compiler's warnings quote schemas.
            )
            assert self._child.stdout
            if await self._child.stdout.readline():
                return
        await self.aclose()
        self._working = False
        log.warning("xgrammar does not load, so grammars go to workers uncompiled")
