"""Real agents run from `.venv-clients`, with an empty home folder and a clean environment.

Their HTTP proxy is a local socket that forwards nothing, so the proxy is all that they can reach.
"""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.api.rig import LEDGER, rigged
from tests.clients.node import NODE, PACKAGES

ENVIRONMENT = Path(__file__).parents[2] / ".venv-clients"


@pytest.fixture
def installed():
    def find(pattern):
        found = next(ENVIRONMENT.glob(pattern), None)
        assert found, f"{pattern} is not in {ENVIRONMENT}: run `make test-clients`"
        return found

    return find


@pytest.fixture
def newest_codex(installed):
    """PyPI has it a few releases later than npm."""
    if NODE is None:
        return installed("lib/*/site-packages/codex_cli_bin/bin/codex")
    return next(PACKAGES.glob("@openai/codex-*/vendor/*/bin/codex"))


@pytest.fixture
async def rig(tmp_path):
    async with rigged(
        tmp_path,
        # The scripted model has a token for each byte, and these agents' prompts are long.
        model={"context_length": 150_000, "aliases": ["gpt-5.5"]},
        server={"api_keys": ["alice"]},
        mcp={"servers": {"ledger": LEDGER | {"attach": "always"}}},
    ) as rig:
        yield rig


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
async def run(tmp_path, project):
    dead_end = await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0)
    address = f"http://127.0.0.1:{dead_end.sockets[0].getsockname()[1]}"
    (tmp_path / "home").mkdir()
    clean = {"PATH": os.defpath, "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path)}
    clean |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], address)
    clean["NO_PROXY"] = "127.0.0.1"

    async def run(*command, **variables):
        process = await asyncio.create_subprocess_exec(
            *command,
            env=clean | variables,
            cwd=project,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            out, err = await asyncio.wait_for(process.communicate(), 100)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode == 0, (out + err).decode()[-4000:]
        return out.decode().strip()

    async with dead_end:
        yield run


@pytest.fixture
def claude_code(rig, run, installed):
    return lambda task, *options: run(
        installed("lib/*/site-packages/claude_agent_sdk/_bundled/claude"),
        *("--print", task, "--permission-mode", "acceptEdits", *options),
        ANTHROPIC_BASE_URL=rig.url,
        ANTHROPIC_API_KEY="alice",
        ANTHROPIC_MODEL="m",
        ANTHROPIC_DEFAULT_HAIKU_MODEL="m",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        DISABLE_TELEMETRY="1",
        DISABLE_AUTOUPDATER="1",
    )


@pytest.fixture
def python_agent(rig, run, installed):
    return lambda agent: run(
        installed("bin/python"),
        Path(__file__).with_name("python_agents.py"),
        agent,
        OPENAI_BASE_URL=f"{rig.url}/v1",
        OPENAI_API_KEY="alice",
        OPENAI_AGENTS_DISABLE_TRACING="1",
        ANTHROPIC_BASE_URL=rig.url,
        ANTHROPIC_API_KEY="alice",
    )
