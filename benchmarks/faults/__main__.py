"""`python -m benchmarks.faults [--mixed]`. Exits with 1 after a failure."""

import argparse
import asyncio
import resource
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.faults import kills, mixed


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill and restart a worker under load.")
    parser.add_argument("--streams", type=int, help="plain streams at once (500, or 16 if mixed)")
    parser.add_argument("--cycles", type=int, default=3)
    parser.add_argument("--constrained", action="store_true")
    parser.add_argument("--worker", default="proxy.testing:ScriptedWorker")
    group = parser.add_argument_group("mixed traffic with bad inputs, kills and reloads")
    group.add_argument("--mixed", action="store_true")
    group.add_argument("--seconds", type=float, default=600, help="0 sends each input once")
    group.add_argument("--only", default="", help="a pattern for the names of the inputs")
    group.add_argument("--alone", action="store_true", help="the inputs, and nothing beside them")
    group.add_argument("--fast", action="store_true", help="with the proxy's fast profile")
    options = parser.parse_args()
    options.streams = options.streams or (16 if options.mixed else 500)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # No orphans.
    with TemporaryDirectory() as folder:
        passed = asyncio.run((mixed if options.mixed else kills).measure(Path(folder), options))
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


main()
