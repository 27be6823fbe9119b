"""What the plain install says. The worker itself is tested in tests/engines."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

from proxy.cli import main

pytestmark = pytest.mark.skipif(bool(find_spec("torch")), reason="the `local` extra is installed")


def test_the_worker_names_the_missing_extra():
    result = subprocess.run([sys.executable, "-m", "proxy.local"], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: the embedded worker needs the `local` extra")


def test_the_demo_names_the_missing_extra(capsys):
    assert main(["demo"]) == 2
    assert "make demo" in capsys.readouterr().err
