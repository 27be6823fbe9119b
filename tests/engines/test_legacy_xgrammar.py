"""The tests of grammars again, on the xgrammar that TensorRT-LLM pins."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = [
    *(f"tests/grammar/test_{name}.py" for name in ("formats", "legacy", "templates", "values")),
    *(f"tests/schema/test_{name}.py" for name in ("fit", "properties")),
]


def test_legacy_tags_hold_on_xgrammar_0_1_32():
    env = os.environ | {"PYTHONPATH": str(Path(os.environ["ENGINES_DIR"], "xgrammar-0.1.32"))}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    loaded = python("-c", "from tests.grammar.oracle import DIALECT; print(DIALECT)")
    assert loaded.stdout == "legacy\n", loaded.stderr
    run = python("-m", "pytest", "-q", *TESTS)
    assert run.returncode == 0, run.stdout[-5000:]
