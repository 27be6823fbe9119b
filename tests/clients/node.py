"""The clients that come from npm, which `make test-clients` installs from `package.json`."""

import shutil
from pathlib import Path

import pytest

NODE = shutil.which("node")
PACKAGES = Path(__file__).with_name("node_modules")
needs_node = pytest.mark.skipif(NODE is None, reason="Node.js is not installed")
