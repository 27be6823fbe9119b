"""Codex and Claude Code look at an image and go on, whether or not the model sees."""

import pytest

from proxy.testing import ScriptedWorker, running_proxy
from tests.api.rig import Rig
from tests.clients.test_agents import CODEX
from tests.harness import call
from tests.images.pictures import RED, png
from tests.images.seeing import PLACE, SeeingWorker, vision_model

NOTE = "here is left out"
PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj
trailer<</Root 1 0 R>>
%%EOF
"""


@pytest.fixture(params=[True, False], ids=["sees", "blind"])
def sees(request):
    return request.param


@pytest.fixture
async def rig(tmp_path, sees):
    folder = vision_model(tmp_path / "model", context_length=150_000)
    async with (SeeingWorker if sees else ScriptedWorker)(folder) as worker:
        model = {"name": "m", "workers": [worker.url], "tokenizer": str(folder)}
        async with running_proxy({"models": [model]}) as url:
            rig = Rig(worker, url)
            async with rig.openai, rig.anthropic:
                yield rig


@pytest.fixture
def shot(project):
    (project / "word.txt").write_text("PELICAN\n")
    (project / "shot.png").write_bytes(png(RED))
    return project / "shot.png"


@pytest.fixture
def codex(rig, run, newest_codex, tmp_path):
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(CODEX.format(model="m", url=rig.url))
    command = newest_codex, "exec"
    return lambda *words: run(*command, "--skip-git-repo-check", *words, PROXY_KEY="alice")


def assert_looked_and_went_on(rig, sees):
    *_, before, last = rig.worker.requests
    assert (last.text.count("<|see|>"), last.text.count(NOTE)) == (sees, not sees)
    assert "PELICAN" in last.text
    assert last.ids[: len(before.ids)] == before.ids
    if sees:
        assert PLACE in rig.worker.prompt and len(rig.worker.images[-1]) == 1


async def test_codex_views_an_image(rig, codex, shot, sees):
    read = call("exec_command", cmd="cat word.txt")
    rig.worker.queue(call("view_image", path=str(shot)), read, "Seen.", "Still here.")
    assert await codex("Look at shot.png.") == "Seen."
    assert_looked_and_went_on(rig, sees)
    assert await codex("resume", "--last", "And now?") == "Still here."


async def test_codex_goes_on_after_the_users_image(rig, codex, shot, sees):
    rig.worker.respond = lambda _: "Fine."
    if sees:
        assert await codex("What is this?", "--image", str(shot)) == "Fine."
    else:
        with pytest.raises(AssertionError, match="Could not process image"):
            await codex("What is this?", "--image", str(shot))
    assert await codex("resume", "--last", "And now?") == "Fine."
    assert (rig.prompt.count("<|see|>"), rig.prompt.count(NOTE)) == (sees, not sees)


async def test_claude_code_reads_an_image(rig, claude_code, shot, sees):
    read = call("Read", file_path=str(shot.with_name("word.txt")))
    rig.worker.queue(call("Read", file_path=str(shot)), read, "Seen.")
    assert await claude_code("Look at shot.png.") == "Seen."
    assert_looked_and_went_on(rig, sees)


async def test_claude_code_reads_a_pdf(rig, claude_code, project):
    (project / "paper.pdf").write_bytes(PDF)
    rig.worker.queue(call("Read", file_path=str(project / "paper.pdf")), "Unread.")
    assert await claude_code("Read paper.pdf.") == "Unread."
    assert f"The file {NOTE}" in rig.prompt


async def test_claude_code_recovers_from_the_users_image(rig, claude_code, shot, sees):
    rig.worker.queue("Fine.")
    assert await claude_code("What is @shot.png about?") == "Fine."
    # The request was refused, and Claude Code took the image out itself.
    assert (rig.prompt.count("<|see|>"), rig.prompt.count(NOTE)) == (sees, 0)
