"""One run has an image, a slow MCP tool, a sub-agent, a full context and a compaction.

Each agent's is made with a model that sees, and with one that does not. Another run fills the
context three times, and shows that the worker's cache holds in between.
"""

import asyncio
import itertools
import re

import pytest

from tests.api.rig import rigged, think
from tests.clients.connected import claude as claude
from tests.clients.connected import codex as codex
from tests.edits.rig import QUESTION, extends
from tests.harness import call
from tests.images.pictures import RED, png
from tests.images.seeing import PLACE, SeeingWorker
from tests.mcp.servers import harbour as harbour
from tests.mcp.servers import key
from tests.search.rig import unspaced

CONTEXT = 150_000
ERRAND, REPORT = "Count the pelicans.", "There are nine pelicans."
SUMMARY = "The book is read."


@pytest.fixture(params=["seeing", "blind"])
async def rig(request, tmp_path, harbour):
    async with rigged(
        tmp_path,
        sees=request.param == "seeing",
        model={"context_length": CONTEXT, "keep_thoughts": request.param == "keeping"},
        server={"api_keys": ["alice"], "keep_alive_interval": 0.2},
        mcp={"servers": {"harbour": harbour.table(allow=["slow_read"])}},
    ) as rig:
        yield rig


class Voyage:
    """The model's side. A step is its next reply, or a function from the prompt to that."""

    def __init__(self, rig, harbour, project):
        self.rig, self.harbour, self.project = rig, harbour, project
        self.key = key()
        self.slow = call("slow_read", key=self.key)
        self.picture = project / "flag.png"
        self.picture.write_bytes(png(RED))
        self.numbers = itertools.count()

    def pages(self, read, count):
        """Calls at once. The model has a token for each byte, so the agents guess far too few.

        Claude Code guesses more where letters and digits alternate, so names are not random."""
        pages = [self.project / f"{next(self.numbers):012}.txt" for _ in range(count)]
        for page in pages:
            page.write_text(f"{page.name} of the long book, a long line in it\n" * 300)
        return "\n".join(map(read, pages))

    async def make(self, agent, steps, asks_for_summary):
        steps = [*steps]

        def respond(request):
            if asks_for_summary(request.text):
                return f"<summary>{SUMMARY}</summary>"
            if ERRAND in request.text and "Make the voyage." not in request.text:
                return REPORT
            self.prompts.append(request.text)
            step = steps.pop(0) if steps else "Arrived."
            return think("Onward.") + (step(request.text) if callable(step) else step)

        async def release():
            await self.harbour.noted(f"started {self.key}")
            await asyncio.sleep(5)
            self.harbour.release(self.key)

        self.prompts, self.rig.worker.respond = [], respond
        answer, _ = await asyncio.gather(agent("Make the voyage."), release())
        assert answer == "Arrived." and not steps
        *_, before, after = self.prompts
        assert f"done {self.key}" in before and self.harbour.count(f"started {self.key}") == 1
        assert REPORT in before
        if isinstance(self.rig.worker, SeeingWorker):
            assert PLACE in before and self.rig.worker.images[1]
        else:
            assert re.search(r"<tool_response>\n[^<]*image", before)  # It says why there is none.
        assert SUMMARY in after

    async def outlast(self, agent, read, asks_for_summary):
        """Returns the rounds that did not extend the one before, and those that were summaries.

        Every third round is one of the proxy's own, which the agent does not send back."""
        requests, summaries = self.rig.worker.requests, []

        def respond(request):
            if asks_for_summary(request.text):
                summaries.append(len(requests) - 1)
                return f"<summary>{SUMMARY}</summary>"
            if len(summaries) == 3:
                return "Arrived."
            own = unspaced("slow_read", key=self.key)
            return think("Onward.") + (self.pages(read, 1) if len(requests) % 3 else own)

        self.harbour.release(self.key)
        self.rig.worker.respond = respond
        assert await agent("Make the voyage.") == "Arrived."
        assert len(requests) > 15 and f"done {self.key}" in requests[summaries[-1]].text
        pairs = enumerate(itertools.pairwise(requests), 1)
        return {index for index, (a, b) in pairs if not extends(b, a)}, set(summaries)


@pytest.fixture
def voyage(rig, harbour, project):
    return Voyage(rig, harbour, project)


@pytest.mark.parametrize(
    ("rig", "setting"),
    [
        ("seeing", "supports_websockets=false"),
        ("blind", "supports_websockets=false"),
        ("seeing", "supports_websockets=true"),
        ("seeing", "capabilities.remote_compaction=unsupported"),
    ],
    indirect=["rig"],
)
async def test_codex(voyage, codex, setting):
    def wait(prompt):
        return call("wait_agent", targets=re.findall(r'"agent_id": ?"(.+?)"', prompt))

    steps = [
        call("view_image", path=str(voyage.picture)),
        voyage.slow,
        call("spawn_agent", message=ERRAND),
        wait,
        voyage.pages(lambda page: call("exec_command", cmd=f"cat {page}"), 9),
    ]
    settings = [f"-cmodel_providers.proxy.{x}" for x in (setting, "stream_idle_timeout_ms=2000")]
    await voyage.make(
        lambda task: codex(*settings, task),
        steps,
        lambda text: QUESTION in text or "CHECKPOINT" in text[-1000:],
    )
    assert "The context is full" in "".join(each.text for each in voyage.rig.worker.requests)


async def test_claude_code(voyage, claude, capsys):
    errand = {"description": "Count", "prompt": ERRAND, "model": "sonnet"}
    steps = [
        call("Read", file_path=str(voyage.picture)),
        voyage.slow,
        call("Agent", subagent_type="general-purpose", run_in_background=False, **errand),
        voyage.pages(lambda page: call("Read", file_path=str(page)), 2),
        voyage.pages(lambda page: call("Read", file_path=str(page)), 4),
    ]
    await voyage.make(
        claude, steps, lambda text: "<summary>" in text[-10_000:] and SUMMARY not in text
    )
    assert "context_length_exceeded" in capsys.readouterr().out


@pytest.mark.parametrize("rig", ["keeping"], indirect=True)
async def test_codex_fills_the_context_again_and_again(voyage, codex):
    fresh, summaries = await voyage.outlast(
        codex, lambda page: unspaced("exec_command", cmd=f"cat {page}"), lambda x: QUESTION in x
    )
    assert fresh == {index + 1 for index in summaries}


@pytest.mark.parametrize("rig", ["keeping"], indirect=True)
async def test_claude_code_fills_the_context_again_and_again(voyage, claude):
    fresh, summaries = await voyage.outlast(
        claude, lambda page: unspaced("Read", file_path=page), lambda x: "<summary>" in x[-10_000:]
    )
    # It leaves its last round out of the question, and puts it after the summary.
    assert fresh - summaries == {index + 1 for index in summaries}
