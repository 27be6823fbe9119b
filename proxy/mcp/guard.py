"""Runs a stdio server, and ends its whole process group once it or the proxy is gone.

A proxy that is killed cannot stop its children, and not every server exits when its input closes.

This is a script, run as `guard.py PROXY_PID COMMAND...` at the head of a new process group.
It imports only the standard library, so that it starts fast and stays small.
"""

import os
import signal
import subprocess
import sys
import threading

_POLL_SECONDS = 0.2
_GRACE_SECONDS = 1.0


def main(proxy: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    os.close(0)
    os.close(1)  # The end of the output is what tells the proxy that the server is gone.
    stopping: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopping.append(number))
    running = threading.Thread(target=server.wait)
    running.start()
    while running.is_alive() and os.getppid() == proxy and not stopping:
        running.join(_POLL_SECONDS)
    os.killpg(os.getpid(), signal.SIGTERM)
    running.join(_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
