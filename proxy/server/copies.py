"""What a supervised copy of the command is given: a socket, and a folder that all copies share."""

import os
import socket
from pathlib import Path

from proxy.core.errors import ConfigError

FOLDER = "PROMETHEUS_MULTIPROC_DIR"
SOCKET = "_PROXY_SOCKET"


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
