"""Each agent finishes a task of several turns, with the settings that docs/clients.md gives.

Every task starts with a round that the proxy's own MCP server answers.
"""

import pytest

from tests.api.rig import think
from tests.harness import call

ADD = call("add", a=20, b=22)


def assert_remembered(rig, *texts):
    """The last prompt has all of the task, once and in order."""
    assert [rig.prompt.count(text) for text in texts] == [1] * len(texts)
    places = [rig.prompt.index(text) for text in texts]
    assert places == sorted(places)


@pytest.mark.parametrize(
    "agent", ["agents", "agents-stored", "pydantic-chat", "pydantic-responses", "pydantic-messages"]
)
async def test_python_agents(rig, python_agent, agent):
    rig.worker.queue(
        ADD,
        think("First her city.") + call("home", person="Ann"),
        call("weather", city="Tromso"),
        "Ann has sleet.",
    )
    answer = await python_agent(agent)
    assert answer == "Ann has sleet."
    assert_remembered(rig, "sum=42", "First her city.", "\nTromso\n", "\nsleet\n")


@pytest.mark.parametrize("agent", ["agents-conversation", "agents-session"])
async def test_a_second_run_goes_on_from_a_conversation(rig, python_agent, agent):
    first = ADD, call("home", person="Ann"), call("weather", city="Tromso"), "Ann has sleet."
    rig.worker.queue(*first, "Snow.")
    assert await python_agent(agent) == "Snow."
    said = "Ann lives?", "sum=42", "\nTromso\n", "\nsleet\n", "Ann has sleet."
    notes = [f"Note {n}." for n in range(24) if agent == "agents-session"]
    assert_remembered(rig, *said, *notes, "And tomorrow?")
    assert "Note 24." not in rig.prompt


CODEX = """
model = "{model}"
model_provider = "proxy"
model_context_window = 150000
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false

[model_providers.proxy]
name = "proxy"
base_url = "{url}/v1"
env_key = "PROXY_KEY"
"""
PATCH = "*** Begin Patch\n*** Add File: copy.txt\n+pelican\n*** End Patch\n"


@pytest.mark.parametrize(
    ("model", "write"),
    [
        ("m", call("exec_command", cmd="cp word.txt copy.txt")),
        # Under one of OpenAI's names, Codex offers its custom tool.
        ("gpt-5.5", call("apply_patch", input=PATCH)),
    ],
    ids=["function", "custom"],
)
async def test_codex(rig, run, installed, project, tmp_path, model, write):
    (project / "word.txt").write_text("pelican\n")
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(CODEX.format(model=model, url=rig.url))
    read = call("exec_command", cmd="tr a-z A-Z < word.txt")
    rig.worker.queue(ADD, think("First the word.") + read, write, "Copied.")
    codex = installed("lib/*/site-packages/codex_cli_bin/bin/codex")
    options = "--skip-git-repo-check", "--sandbox", "workspace-write"
    assert await run(codex, "exec", *options, "Copy word.txt.", PROXY_KEY="alice") == "Copied."
    assert_remembered(rig, "sum=42", "First the word.", "PELICAN")
    assert (project / "copy.txt").read_text() == "pelican\n"


async def test_claude_code(rig, claude_code, project):
    word, copy = project / "word.txt", project / "copy.txt"
    word.write_text("PELICAN\n")
    rig.worker.queue(
        ADD,
        think("First the word.") + call("Read", file_path=str(word)),
        call("Write", file_path=str(copy), content="pelican\n"),
        "Copied.",
    )
    assert await claude_code("Copy word.txt.") == "Copied."
    assert_remembered(rig, "sum=42", "First the word.", "PELICAN")
    assert copy.read_text() == "pelican\n"
    assert "x-anthropic-billing-header" not in rig.prompt
    *_, before, last = rig.worker.requests
    assert last.cached_tokens > 0.9 * len(before.ids)


async def test_claude_code_compacts_when_the_context_is_full(rig, claude_code, project):
    def respond(request):
        if "<summary>" in request.text[-10_000:]:
            return "<summary>The pages are read.</summary>"
        if "The pages are read." in request.text:
            return "Finished."
        page = project / f"{len(rig.worker.requests)}.txt"
        page.write_text(f"{page.name} of the long book\n" * 1000)
        return call("Read", file_path=str(page))

    rig.worker.respond = respond
    # The window that it assumes is larger than the model's, so only the refusal can tell it.
    assert await claude_code("Read the book.") == "Finished."
