"""The Open Responses project's own compliance runner, which is not part of this project."""

import json
import os
from pathlib import Path

import pytest

from tests.api.rig import rigged
from tests.clients.node import NODE, needs_node
from tests.harness import call
from tests.open_responses import FOLDER

RUNNER = Path(os.environ.get("OPEN_RESPONSES_RUNNER") or FOLDER / "runner.mjs").absolute()


@pytest.fixture
async def rig(tmp_path):
    """It has no MCP server, since the specification has none of OpenAI's MCP items."""
    async with rigged(tmp_path, sees=True, server={"api_keys": ["alice"]}) as rig:
        yield rig


@needs_node
@pytest.mark.skipif(
    not RUNNER.exists(), reason=f"there is no {RUNNER}; OPEN_RESPONSES_RUNNER can name another file"
)
async def test_the_runner_passes(rig, run):
    rig.worker.respond = lambda request: (
        call("get_weather", location="San Francisco, CA") if "get_weather" in request.text else "OK"
    )
    options = "-u", f"{rig.url}/v1", "-k", "alice", "-m", "m", "--json"
    start = "sh", "-c", '"$@" || true', "sh", NODE, "--experimental-websocket"
    report = json.loads(await run(*start, RUNNER, *options))
    assert {x["id"]: x["errors"] for x in report["results"] if x["status"] == "failed"} == {}
    assert report["summary"] == {"passed": 17, "failed": 0, "skipped": 0, "total": 17}
