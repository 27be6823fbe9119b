"""Logs on standard error: readable on a terminal, and one JSON object a line otherwise.

A thread does the writing, so a stalled reader of the log cannot stall requests.
"""

import atexit
import logging
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from functools import cache

import msgspec
import structlog
from structlog.typing import EventDict, Processor

from proxy.config.telemetry import LoggingSettings

IDS: ContextVar[Mapping[str, str] | None] = ContextVar("ids", default=None)
"""The request and trace ids that every line of a request carries."""

_LEVELS = logging.getLevelNamesMapping() | {"EXCEPTION": logging.ERROR}
_COMPONENTS = {"server": "app", "backends": "workers", "model": "prompt", "schema": "grammar"}
"""The folders that `logging.levels` knows under another name."""
_MAX_WAITING = 10_000
_PIPE_BUF = 4096
_URL = re.compile(r"(://)(?:[^\s/]*@)?([^\s/?#]*)\S*")

_thresholds: dict[str | None, int] = {None: logging.INFO}
"""By component, and under None for all the others."""


class _Sink:
    def __init__(self) -> None:
        self._lines: deque[str] = deque()
        self._dropped = 0
        self._lock = threading.Lock()
        self._wake = threading.Event()
        threading.Thread(target=self._run, name="log", daemon=True).start()
        atexit.register(self.flush)

    def write(self, line: str) -> None:
        if len(self._lines) < _MAX_WAITING:
            self._lines.append(line)
        else:
            self._dropped += 1
        if not self._wake.is_set():
            self._wake.set()

    def _run(self) -> None:
        while self._wake.wait():
            time.sleep(0.05)  # One wake-up serves many lines.
            self._wake.clear()
            self.flush()

    def flush(self) -> None:
        if not self._lock.acquire(timeout=1):
            return
        with suppress(OSError):
            while self._lines:
                # Small writes of whole lines do not interleave with other processes' writes.
                data = self._lines.popleft() + "\n"
                while self._lines and len(data) + len(self._lines[0]) < _PIPE_BUF:
                    data += self._lines.popleft() + "\n"
                os.write(2, data.encode(errors="backslashreplace"))
        self._lock.release()
        if self._dropped:
            count, self._dropped = self._dropped, 0
            structlog.get_logger("proxy.app").warning("log lines dropped", count=count)


class _Logger:
    """structlog's lowest layer: it knows its component and takes finished lines."""

    def __init__(self, name: str, sink: _Sink) -> None:
        package, _, module = name.partition(".")
        folder = module.partition(".")[0]
        self.component = _COMPONENTS.get(folder, folder) if package == "proxy" else package
        self.debug = self.info = self.warning = self.error = self.critical = sink.write
        self.exception = sink.write

    @property
    def level(self) -> int:
        return _thresholds.get(self.component) or _thresholds[None]


class _Filtering(structlog.make_filtering_bound_logger(logging.DEBUG)):  # type: ignore[misc]
    """structlog fixes a logger's level at its first use, and a reload must be able to change it."""

    def is_enabled_for(self, level: int) -> bool:
        return level >= self.get_effective_level()

    def get_effective_level(self) -> int:
        return int(self._logger.level)

    def debug(self, event: str, *args: object, **fields: object) -> None:
        if self.is_enabled_for(logging.DEBUG):
            super().debug(event, *args, **fields)


class _Libraries(logging.Handler):
    """Other libraries' warnings. Below that level they log headers and bodies, so it stays off.

    Even their warnings quote headers, URLs and exceptions, so of the values only numbers are kept.
    """

    def emit(self, record: logging.LogRecord) -> None:
        fields = {"cause": type(record.exc_info[1]).__name__} if record.exc_info else {}
        text = str(record.msg)
        if record.args and isinstance(record.args, tuple):
            with suppress(TypeError, ValueError):
                text %= tuple(map(_harmless, record.args))
        # asyncio's further lines show a task with its exception.
        line = _URL.sub(r"\1\2", text.partition("\n")[0][:500])
        level = logging.WARNING if record.levelno < logging.ERROR else logging.ERROR
        structlog.get_logger(record.name).log(level, line, **fields)


def _harmless(value: object) -> object:
    if isinstance(value, int | float | Enum | None):
        return value
    return type(value).__name__ if isinstance(value, BaseException) else "***"


def _annotate(logger: _Logger, method: str, event: EventDict) -> EventDict:
    if _LEVELS[method.upper()] < logger.level:
        raise structlog.DropEvent
    event["level"] = "error" if method == "exception" else method
    event["component"] = logger.component
    event.update(IDS.get() or ())
    return event


def _to_json(_logger: object, _method: str, event: EventDict) -> str:
    try:
        return msgspec.json.encode(event, enc_hook=str).decode()
    except UnicodeEncodeError:
        return msgspec.json.encode({key: ascii(value) for key, value in event.items()}).decode()


_sink = cache(_Sink)


def flush() -> None:
    _sink().flush()


def set_levels(settings: LoggingSettings) -> None:
    global _thresholds
    named = [(None, settings.level), *settings.levels.items()]
    _thresholds = {component: _LEVELS[level.upper()] for component, level in named}


def configure(settings: LoggingSettings) -> None:
    set_levels(settings)
    sink = _sink()
    terminal = sys.stderr.isatty()
    processors: list[Processor] = [_annotate, structlog.processors.format_exc_info]
    if settings.format == "console" or (settings.format == "auto" and terminal):
        processors += [
            structlog.processors.TimeStamper("%H:%M:%S", utc=False),
            # As reprs, values cannot add lines or control codes.
            structlog.dev.ConsoleRenderer(
                sort_keys=False,
                colors=terminal,
                repr_native_str=True,
                exception_formatter=structlog.dev.plain_traceback,
            ),
        ]
    else:
        processors += [structlog.processors.TimeStamper("iso"), _to_json]
    structlog.configure(
        processors=processors,
        wrapper_class=_Filtering,
        logger_factory=lambda name="proxy.app": _Logger(name, sink),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, handlers=[_Libraries()], force=True)
    logging.captureWarnings(True)
