"""An event loop on which grpcio keeps up.

grpcio's thread writes a byte to a socket for each event. Its callback handles every event that
waits, but reads only one byte. So the loop would take an empty turn for each of the others, and
once the socket is full, all streams together would get one event for each turn.
"""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import uvloop

_HANDLER = "PollerCompletionQueue._handle_events"


class Loop(uvloop.Loop):
    def add_reader(self, fd: Any, callback: Callable[..., object], *args: Any) -> None:  # type: ignore[override]
        if getattr(getattr(callback, "func", None), "__qualname__", "") == _HANDLER:
            callback = partial(_after_draining, fd, callback)
        super().add_reader(fd, callback, *args)


def _after_draining(wakeups: socket.socket, handle: Callable[[], object]) -> None:
    """The last byte is left for `handle`."""
    if spare := len(wakeups.recv(4096, socket.MSG_PEEK)) - 1:
        wakeups.recv(spare)
    handle()
