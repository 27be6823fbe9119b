"""The embedded worker's command. Its only standard output is its URL, once it is ready."""

import argparse
import asyncio
import os
import sys
import threading
from contextlib import suppress

from proxy.core.errors import ConfigError
from proxy.local import DEFAULT_MODEL, require_extra


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m proxy.local", description="Serve a model on the CPU, on 127.0.0.1, over gRPC."
    )
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub id or a folder")
    parser.add_argument("--port", type=int, default=50051, help="0 picks a free one")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument(
        "--exit-with-stdin", action="store_true", help="exit when standard input closes"
    )
    options = parser.parse_args()
    if not 0 <= options.port <= 65535:
        parser.error("--port should be between 0 and 65535")
    if options.exit_with_stdin:
        threading.Thread(target=_exit_with_stdin, daemon=True).start()
    # By default torch's threads spin while they wait, and starve each other on a busy machine.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        require_extra()
        from proxy.local.model import LocalModel
        from proxy.local.service import serve

        asyncio.run(serve(LocalModel(options.model, options.dtype), options.port))
    except ConfigError as error:
        sys.exit(f"error: {error}")


def _exit_with_stdin() -> None:
    """A pipe closes however the parent ends, even when it is killed."""
    while os.read(0, 4096):
        pass
    os._exit(0)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main()
