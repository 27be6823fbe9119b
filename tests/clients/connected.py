"""Agents that are set up with nothing but what `proxy connect` prints for the test's `rig`.

Only their updates and telemetry are turned off besides.
"""

import pytest

from tests.clients.node import NODE, PACKAGES
from tests.clients.test_agents import CODEX
from tests.harness import command

QUIET_CODEX = CODEX[CODEX.index("check_for_update") : CODEX.index("[model_providers")]


async def settings(rig, client):
    code, out, errors = await command("connect", client, "--url", rig.url, "--key", "alice")
    assert code == 0, errors
    return out


@pytest.fixture
async def codex(rig, run, newest_codex, tmp_path):
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(QUIET_CODEX + await settings(rig, "codex"))
    if NODE is None:
        pytest.skip("the newest Codex comes from npm, and Node.js is not installed")
    start = newest_codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"
    return lambda *arguments: run(*start, *arguments, PROXY_KEY="alice")


@pytest.fixture
async def claude(rig, run, installed):
    binary = installed("lib/*/site-packages/claude_agent_sdk/_bundled/claude")
    script = await settings(rig, "claude") + 'exec "$@" --permission-mode acceptEdits'
    return lambda task: run(
        *("sh", "-c", script, "sh", binary, "--print", task),
        PROXY_KEY="alice",
        DISABLE_TELEMETRY="1",
        DISABLE_AUTOUPDATER="1",
    )


@pytest.fixture
async def opencode(rig, run, project):
    (project / "opencode.json").write_text(await settings(rig, "opencode"))
    quiet = "AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"
    return lambda task: run(
        *(PACKAGES / ".bin/opencode", "run", "--title", "Test", task),
        PROXY_KEY="alice",
        **{f"OPENCODE_DISABLE_{each}": "1" for each in quiet},
    )
