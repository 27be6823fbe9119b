"""`python -m benchmarks.faults [--mixed]`. Exits with 1 after a failure."""

import argparse
import asyncio
import resource
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.faults import kills, mixed


async def measure(folder: Path, options: argparse.Namespace) -> bool:
    """SIGTERM, too, ends the processes that it has started."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    return await (mixed if options.mixed else kills).measure(folder, options)


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill and restart a worker under load.")
    parser.add_argument("--streams", type=int, help="plain streams at once (500, or 8 if mixed)")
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
    options.streams = options.streams or (8 if options.mixed else 500)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with TemporaryDirectory() as folder:
        passed = asyncio.run(measure(Path(folder), options))
    print("passed" if passed else "FAILED")
    sys.exit(not passed)


main()
