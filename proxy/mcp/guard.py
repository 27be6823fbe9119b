"""Runs a stdio server, and ends its whole process group once it or the proxy is gone.

A proxy that is killed cannot stop its children, and not every server exits when its input closes.
The guard also relays the server's output, because the SDK would buffer a line of any length.

This is a script, run as `guard.py PROXY_PID MAX_LINE_BYTES COMMAND...` at the head of a new
process group. It imports only the standard library, so that it starts fast and stays small.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1.0


def main(proxy: int, max_line: int, command: list[str]) -> None:
    source, sink = os.pipe()
    try:
        server = subprocess.Popen(command, stdout=sink)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    os.close(sink)
    os.close(0)
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))
    relay = threading.Thread(target=_relay, args=(source, max_line))
    relay.start()
    while relay.is_alive() and server.poll() is None and os.getppid() == proxy and not stopping:
        relay.join(_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
        relay.join(_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _relay(source: int, max_line: int) -> None:
    """Closing the output at the end is what tells the proxy that the server is gone."""
    line = 0
    with suppress(OSError), open(1, "wb") as output:
        while line <= max_line and (chunk := os.read(source, 65536)):
            line = len(chunk.rpartition(b"\n")[2]) + (0 if b"\n" in chunk else line)
            output.write(chunk)
            output.flush()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
