"""The child of `precompile`: for each line with a tag, a line with the fault as a JSON string.

It is run by its path, imports nothing of the proxy, and ends when its input does.
"""

import json
import re
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

_MEMORY = 2 * 1024**3


def _load() -> Any:
    """xgrammar's native core. The package's `__init__`, which needs torch, is left unrun."""
    spec = find_spec("xgrammar")
    assert spec
    sys.modules["xgrammar"] = module_from_spec(spec)
    sys.modules["torch"] = None  # type: ignore[assignment]  # tvm_ffi would import it if it could.
    import_module("xgrammar.load_binding")
    return import_module("xgrammar.base")._core


def _limit(seconds: float) -> None:
    """SIGPROF ends the process even inside native code. Windows has neither limit."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        signal.setitimer(signal.ITIMER_PROF, seconds)
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))


def main(seconds: float) -> None:
    core = _load()
    print(flush=True)
    for line in sys.stdin.buffer:
        _limit(seconds)
        fault = ""
        try:
            core.Grammar.from_structural_tag(line.decode())
        except Exception as error:
            fault = re.sub(r"\[[\d:]+\] \S+ ", "", str(error)).strip()[:300] or "it is not valid"
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
