"""The client scenarios of the MCP project's own conformance suite, which needs Node.js 22."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.node import NODE, PACKAGES
from tests.harness import ROOT

SUITE = PACKAGES / "@modelcontextprotocol/conformance/dist/index.js"
REFUSED = {"elicitation-sep1034-client-defaults": "the proxy has no user to ask"}


def scenarios():
    def node(*arguments):
        return subprocess.check_output([NODE, *arguments], text=True)

    if not (NODE and SUITE.exists() and int(node("-p", "parseInt(process.versions.node)")) >= 22):
        yield pytest.param(None, marks=pytest.mark.skip("it needs npm, and Node.js 22 or later"))
        return
    for line in node(SUITE, "list", "--client").splitlines()[1:]:
        name = line.split()[1]
        marks = [pytest.mark.xfail(reason=REFUSED[name], strict=True)] if name in REFUSED else []
        yield pytest.param(name, marks=marks)


@pytest.mark.parametrize("scenario", list(scenarios()))
async def test_the_scenario_passes(run, scenario):
    """The suite's exit status is 1 for a failed check, and for a warning too."""
    await run(
        *(NODE, "--require", Path(__file__).with_name("loopback.cjs"), SUITE, "client"),
        *("--command", f"{sys.executable} -m tests.clients.mcp_operator"),
        *("--scenario", scenario, "--timeout", "90000"),
        PYTHONPATH=str(ROOT),
        NO_PROXY="127.0.0.1,localhost",
    )
