"""Each agent, set up with nothing but what `proxy connect` prints, outlasts its context."""

import re

import pytest

from tests.api.rig import LEDGER, rigged, think
from tests.clients.connected import claude as claude
from tests.clients.connected import codex as codex
from tests.clients.connected import opencode as opencode
from tests.clients.node import needs_node
from tests.clients.test_agents import ADD, PATCH, assert_remembered
from tests.edits.rig import QUESTION
from tests.harness import call

CONTEXT = 150_000
"""The scripted model has a token for each byte."""
SUMMARY = "<summary>The pages are read.</summary>"


@pytest.fixture
async def rig(tmp_path):
    async with rigged(
        tmp_path,
        model={"context_length": CONTEXT},
        server={"api_keys": ["alice"], "keep_alive_interval": 0.2},
        mcp={"servers": {"ledger": LEDGER}},
    ) as rig:
        yield rig


def read_a_long_book(rig, project, read, asks_for_summary):
    """The model reads pages until it has been asked for a summary."""

    def respond(request):
        if "The pages are read." in request.text:
            return "Finished."
        if asks_for_summary(request.text):
            return SUMMARY
        page = project / f"{len(rig.worker.requests)}.txt"
        page.write_text(f"{page.name} of the long book, in which every line is a long line\n" * 150)
        return read(str(page))

    rig.worker.respond = respond


def assert_compacted_in_time(rig, capsys):
    assert "status=400" not in capsys.readouterr().out
    assert max(len(request.ids) for request in rig.worker.requests) > CONTEXT / 2


async def test_codex_patches_under_the_models_own_name(rig, codex, project):
    rig.worker.queue(ADD, think("A patch.") + call("apply_patch", input=PATCH), "Copied.")
    assert await codex("Write copy.txt.") == "Copied."
    assert_remembered(rig, "You are a coding agent. You work", "sum=42", "A patch.")
    assert (project / "copy.txt").read_text() == "pelican\n"


async def test_codex_applies_the_example_in_its_instructions(rig, codex, project):
    (project / "shop").mkdir()
    (project / "shop/cart.py").write_text("def total(prices):\n    return max(prices)\n")
    (project / "shop/old.py").touch()
    example = re.compile(r"(?ms)^\*\*\* Begin Patch$.*?End Patch\n")
    rig.worker.respond = lambda request: (
        "Done."
        if len(rig.worker.requests) > 1
        else call("apply_patch", input=example.search(request.text)[0])
    )
    assert await codex("Mend the cart.") == "Done."
    assert "sum(prices)" in (project / "shop/cart.py").read_text()
    assert sorted(path.name for path in (project / "shop").iterdir()) == ["NOTES.md", "cart.py"]


async def test_codex_does_not_compact_for_the_sum_of_rounds(rig, codex):
    rig.worker.queue(*[ADD] * 8, call("exec_command", cmd="true"), "Added.")
    assert await codex("Add.") == "Added."
    assert sum(len(request.ids) for request in rig.worker.requests[:9]) > CONTEXT
    assert rig.prompt.count("sum=42") == 8


async def test_codex_compacts_in_time(rig, codex, project, capsys):
    def read(page):
        return call("exec_command", cmd=f"cat {page}")

    read_a_long_book(rig, project, read, lambda text: QUESTION in text)
    assert await codex("Read the book.") == "Finished."
    assert_compacted_in_time(rig, capsys)


async def test_claude_code_does_not_compact_for_the_sum_of_rounds(rig, claude, project):
    (project / "word.txt").write_text("PELICAN\n")
    rig.worker.queue(*[ADD] * 4, call("Read", file_path=str(project / "word.txt")), "Added.")
    assert await claude("Add.") == "Added."
    assert sum(len(request.ids) for request in rig.worker.requests[:5]) > CONTEXT
    assert rig.prompt.count("sum=42") == 4 and "PELICAN" in rig.prompt


async def test_claude_code_compacts_in_time(rig, claude, project, capsys):
    def read(page):
        return call("Read", file_path=page)

    read_a_long_book(rig, project, read, lambda text: "<summary>" in text[-10_000:])
    assert await claude("Read the book.") == "Finished."
    assert_compacted_in_time(rig, capsys)


@needs_node
async def test_opencode_finishes_a_task(rig, opencode, project):
    word, copy = project / "word.txt", project / "copy.txt"
    word.write_text("PELICAN\n")
    read = think("First the word.") + call("read", filePath=str(word))
    rig.worker.queue(ADD, read, call("write", filePath=str(copy), content="pelican\n"), "Copied.")
    assert await opencode("Copy word.txt.") == "Copied."
    assert_remembered(rig, "sum=42", "First the word.", "PELICAN")
    assert copy.read_text() == "pelican\n"


@needs_node
async def test_opencode_compacts_in_time(rig, opencode, project, capsys):
    def read(page):
        return call("read", filePath=page)

    read_a_long_book(rig, project, read, lambda text: '"name": "glob"' not in text)
    assert (await opencode("Read the book.")).endswith("Finished.")
    assert_compacted_in_time(rig, capsys)
