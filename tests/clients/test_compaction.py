"""Real agents have the proxy compact their conversations, and go on from the item."""

from pathlib import Path

import pytest

from tests.api.rig import think
from tests.clients.test_agents import CODEX
from tests.edits.rig import QUESTION, extends
from tests.harness import call


@pytest.mark.parametrize("mode", ["previous_response_id", "input"])
async def test_the_agents_sdk(rig, run, installed, mode):
    rig.worker.queue(call("home", person="Ann"), "Sleet.", "NOTES", "A warm one.", "MORE NOTES")
    answer = await run(
        installed("bin/python"),
        Path(__file__).with_name("compacting_agent.py"),
        mode,
        OPENAI_BASE_URL=f"{rig.url}/v1",
        OPENAI_API_KEY="alice",
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )
    _, answered, asked, resumed, again = rig.worker.requests
    assert answer == "A warm one." and QUESTION in asked.text and "Tromso" in asked.text
    # With `input`, the SDK sends neither the tools nor the instructions.
    assert extends(asked, answered) == extends(again, resumed) == (mode != "input")
    assert "NOTES" in resumed.text and "Ann lives" in resumed.text and "Tromso" not in resumed.text


@pytest.mark.parametrize("overfull", [False, True], ids=["in time", "too late"])
async def test_codex_with_remote_compaction(rig, run, newest_codex, tmp_path, overfull):
    """Too late, the results of one round have taken the history beyond the context."""
    settings = CODEX.format(model="m", url=rig.url).replace(
        "model_context_window = 150000",
        f"model_context_window = 900000\nmodel_auto_compact_token_limit = {90_000}",
    )
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(
        settings + 'capabilities = { remote_compaction = "v2" }\n'
    )

    def respond(request):
        if QUESTION in request.text:
            return "The pages are read."
        if "The pages are read." in request.text:
            return "Finished."
        count = 12 if overfull and len(request.ids) > 80_000 else 1
        page = call("exec_command", cmd="yes Page of the book | head -n 500 | tr P Q")
        return think("The next page.") + "\n".join([page] * count)

    rig.worker.respond = respond
    codex = newest_codex, "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"
    assert await run(*codex, "Read the book.", PROXY_KEY="alice") == "Finished."
    *rounds, last = rig.worker.requests
    asked = [request for request in rounds if QUESTION in request.text]
    worked = rounds[: -len(asked)]
    assert "Read the book." in last.text and "Qage" not in last.text
    if overfull:
        assert asked[0].cached_tokens > 0.9 * len(worked[-1].ids)
        assert "<transcript>" in asked[-1].text
    else:
        assert len(asked) == 1 and extends(asked[0], worked[-1])
