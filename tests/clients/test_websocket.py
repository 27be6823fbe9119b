"""Real agents finish their tasks over WebSocket, and never fall back to HTTP."""

from pathlib import Path

import pytest
from prometheus_client import REGISTRY

from tests.api.rig import LEDGER, rigged, think
from tests.clients.test_agents import ADD, CODEX, assert_remembered
from tests.edits.rig import QUESTION
from tests.harness import call


@pytest.fixture(params=["hypercorn", "uvicorn"])
async def rig(request, tmp_path):
    async with rigged(
        tmp_path,
        model={"context_length": 150_000},
        server={"api_keys": ["alice"], "http": request.param},
        limits={"idle_timeout": 3},
        mcp={"servers": {"ledger": LEDGER | {"attach": "always"}}},
    ) as rig:
        yield rig


@pytest.fixture
def codex(rig, run, newest_codex, tmp_path):
    def start(task, first="", last=""):
        settings = CODEX.format(model="m", url=rig.url) + "supports_websockets = true\n"
        (tmp_path / "home/.codex").mkdir()
        (tmp_path / "home/.codex/config.toml").write_text(first + settings + last)
        options = "--skip-git-repo-check", "--sandbox", "workspace-write"
        return run(newest_codex, "exec", *options, task, PROXY_KEY="alice")

    return start


def script(rig, respond):
    """Returns a list that tells, for each round, whether a WebSocket was open."""
    sockets = []

    def noting(request):
        sockets.append(REGISTRY.get_sample_value("proxy_open_websockets") > 0)
        return respond(request)

    rig.worker.respond = noting
    return sockets


def recalled():
    labels = {"cache": "websocket", "result": "hit"}
    return REGISTRY.get_sample_value("proxy_cache_lookups_total", labels) or 0


async def test_codex(rig, codex, project):
    """Its second command outlasts the idle connection."""
    (project / "word.txt").write_text("pelican\n")
    read = call("exec_command", cmd="tr a-z A-Z < word.txt")
    copy = call("exec_command", cmd="sleep 5; cp word.txt copy.txt")
    replies, before = [ADD, think("First the word.") + read, copy, "Copied."], recalled()
    sockets = script(rig, lambda _: replies.pop(0))
    assert await codex("Copy word.txt.") == "Copied."
    assert sockets == [True] * 4 and recalled() > before
    assert_remembered(rig, "sum=42", "First the word.", "PELICAN")
    assert (project / "copy.txt").read_text() == "pelican\n"


async def test_codex_compacts(rig, codex):
    def respond(request):
        if QUESTION in request.text:
            return "The pages are read."
        if "The pages are read." in request.text:
            return "Finished."
        return call("exec_command", cmd="yes Page of the book | head -n 500 | tr P Q")

    sockets = script(rig, respond)
    limit = "model_auto_compact_token_limit = 70000\n"
    remote = 'capabilities = { remote_compaction = "v2" }\n'
    assert await codex("Read the book.", limit, remote) == "Finished."
    assert all(sockets) and "Read the book." in rig.prompt and "Qage" not in rig.prompt


@pytest.mark.parametrize("mode", ["whole", "chained"])
async def test_the_agents_sdk(rig, run, installed, mode):
    ask = think("First her city.") + call("home", person="Ann")
    replies, before = [ADD, ask, call("weather", city="Tromso"), "Ann has sleet."], recalled()
    sockets = script(rig, lambda _: replies.pop(0))
    answer = await run(
        installed("bin/python"),
        Path(__file__).with_name("websocket_agent.py"),
        mode,
        OPENAI_BASE_URL=f"{rig.url}/v1",
        OPENAI_API_KEY="alice",
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )
    assert answer == "Ann has sleet." and sockets == [True] * 4
    assert recalled() - before == (2 if mode == "chained" else 0)
    assert_remembered(rig, "sum=42", "First her city.", "\nTromso\n", "\nsleet\n")
