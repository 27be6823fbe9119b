"""Real agents use what their vendors would provide: web search, built-in tools and model names."""

import json
from functools import partial
from pathlib import Path

import pytest

from tests.api.rig import rigged, think
from tests.api.search_server import PAGES
from tests.api.test_web import FIND, WEB
from tests.clients.node import NODE, needs_node
from tests.clients.test_agents import CODEX
from tests.harness import call
from tests.search.rig import assert_grows

LOAD = call("ToolSearch", query="select:WebSearch")
ALLOWED = "--allowedTools", "WebSearch"
KEYS = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "alice")


@pytest.fixture
async def rig(tmp_path, request):
    mapped = getattr(request, "param", True)
    async with rigged(
        tmp_path,
        model={"context_length": 150_000, "aliases": ["claude-*"], "keep_thoughts": True},
        mcp={"servers": {"web": WEB}},
        hosted_tools={"web_search": {"server": "web", "tools": ["find"]}} if mapped else {},
    ) as rig:
        yield rig


@pytest.fixture
def variables():
    return {}


@pytest.fixture
def run(run, variables):
    return partial(run, **variables)


@pytest.fixture
def operator(rig, run, installed):
    return lambda agent: run(
        *(installed("bin/python"), Path(__file__).with_name("python_operator.py"), agent),
        **KEYS,
        OPENAI_BASE_URL=f"{rig.url}/v1",
        ANTHROPIC_BASE_URL=rig.url,
        OPENAI_AGENTS_DISABLE_TRACING="1",
    )


@pytest.fixture
def vercel(rig, run):
    urls = dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], f"{rig.url}/v1")
    return lambda script, provider: run(
        NODE, Path(__file__).with_name(script), provider, **urls, **KEYS
    )


async def test_claude_code_searches(rig, claude_code):
    search = call("WebSearch", query="pelicans", blocked_domains=["notbirds.example"])
    rig.worker.queue(LOAD, search, FIND, "They have a pouch.", "Fish.")
    assert await claude_code("What do pelicans eat?", *ALLOWED) == "Fish."
    forced, summing_up = rig.worker.requests[2:4]
    assert "lookup" in forced.grammar.value and summing_up.grammar is None
    assert [page["url"] in rig.prompt for page in PAGES] == [True, True, False]
    assert "They have a pouch." in rig.prompt


@pytest.mark.parametrize("rig", [False], indirect=True)
async def test_claude_code_is_told_that_there_is_no_search(rig, claude_code):
    rig.worker.queue(LOAD, call("WebSearch", query="pelicans"), "I cannot search.")
    assert await claude_code("What do pelicans eat?", *ALLOWED) == "I cannot search."
    assert len(rig.worker.requests) == 3 and "[hosted_tools.web_search]" in rig.prompt


async def test_claude_codes_sub_agent_asks_for_another_model(rig, claude_code):
    def respond(request):
        if "There are 7." in request.text:
            return "Seven."
        if "How many birds?" not in request.text:
            return "There are 7."
        task = {"description": "Count", "prompt": "Count them.", "run_in_background": False}
        return call("Agent", subagent_type="general-purpose", model="sonnet", **task)

    rig.worker.respond = respond
    report = await claude_code("How many birds?", "--output-format", "json")
    assert '"result":"Seven."' in report and '"claude-sonnet-' in report


@pytest.mark.parametrize("variables", [{}, {"MAX_THINKING_TOKENS": "0"}], ids=["on", "off"])
async def test_claude_codes_thinking(rig, claude_code, variables):
    rig.worker.queue("Hello.")
    assert await claude_code("Hi.") == "Hello."
    assert rig.prompt.endswith("</think>\n\n") == bool(variables)


async def test_codex_searches_and_remembers_it(rig, run, installed, tmp_path):
    (tmp_path / "home/.codex").mkdir()
    (tmp_path / "home/.codex/config.toml").write_text(CODEX.format(model="m", url=rig.url))
    codex = installed("lib/*/site-packages/codex_cli_bin/bin/codex"), "exec"
    codex += "--skip-git-repo-check", "--json"
    rig.worker.queue(FIND, call("exec_command", cmd="echo hi"), FIND, "Fish.", "Yes.")
    events = await run(*codex, "What do pelicans eat?", PROXY_KEY="alice")
    assert '"type":"web_search"' in events and '"query":"pelicans"' in events
    await run(*codex, "resume", "--last", "Sure?", PROXY_KEY="alice")
    assert rig.prompt.count("Two kilos a day.") == 2
    assert_grows(rig.worker.requests)


@pytest.mark.parametrize("history", ["whole", "stored"])
async def test_the_agents_sdk_runs_commands_and_patches(rig, operator, project, history):
    (project / "notes.txt").write_text("Pelicans\neat pigeons.\n")
    (project / "old.txt").touch()
    diff = "@@\n Pelicans\n-eat pigeons.\n+eat fish.\n"
    rig.worker.queue(
        think("First the notes.") + call("shell", commands="tr a-z A-Z < notes.txt"),
        FIND,
        call("apply_patch", type="update_file", path="absent.txt", diff=diff),
        call("apply_patch", type="update_file", path="notes.txt", diff=diff),
        call("apply_patch", type="create_file", path="new.txt", diff="+Checked.\n")
        + call("apply_patch", type="delete_file", path="old.txt"),
        "Corrected.",
    )
    assert await operator(history) == "Corrected."
    files = {file.name: file.read_text().strip() for file in project.iterdir()}
    assert files == {"notes.txt": "Pelicans\neat fish.", "new.txt": "Checked."}
    for text in "EAT PIGEONS.", "Two kilos a day.", "Error: [Errno 2]":
        assert rig.prompt.count(text) == 1
    assert_grows(rig.worker.requests)


async def test_anthropics_sdk_keeps_a_memory(rig, operator, project):
    draft, notes = "/memories/draft.md", "/memories/notes.md"
    rig.worker.queue(
        call("memory", command="create", path=draft, file_text="They eat pigeons.\n"),
        call("memory", command="str_replace", path=draft, old_str="pigeons", new_str="fish"),
        call("memory", command="insert", path=draft, insert_line=0, insert_text="Pelicans\n"),
        call("memory", command="rename", old_path=draft, new_path=notes),
        "Noted.",
    )
    assert await operator("memory") == "Noted."
    assert (project / notes[1:]).read_text() == "Pelicans\nThey eat fish.\n"
    assert_grows(rig.worker.requests)


@pytest.mark.parametrize("api", ["responses", "messages"])
async def test_pydantic_ai_reads_searches(rig, operator, api):
    rig.worker.queue(FIND, "Fish.", FIND, "Yes.")
    assert (await operator(f"pydantic-{api}")).count("notbirds.example") >= 2
    assert rig.prompt.count("Two kilos a day.") == 2
    if api == "messages":  # On Responses, it rewrites a search as a function's call.
        assert_grows(rig.worker.requests)


@needs_node
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
async def test_vercels_sdk_reads_searches(rig, vercel, provider):
    rig.worker.queue(FIND, "Fish.", FIND, "Yes.")
    printed = await vercel("vercel_search.mjs", provider)
    assert printed.count(PAGES[0]["url"]) == rig.prompt.count("Two kilos a day.") == 2
    assert_grows(rig.worker.requests)


@needs_node
async def test_vercels_sdk_runs_openais_tools(rig, vercel):
    patch = {"type": "update_file", "path": "a.txt", "diff": "@@\n-old\n+new\n"}
    shells = call("shell", commands=["ls", "pwd"]), call("local_shell", command=["date"])
    rig.worker.queue(*shells, call("apply_patch", **patch), "Done.")
    shell, local, patched = json.loads(await vercel("vercel_operator.mjs", "openai"))
    assert (shell["action"]["commands"], local["action"]["command"]) == (["ls", "pwd"], ["date"])
    assert patched["operation"] == patch and rig.prompt.count("It ran.") == 3
    assert_grows(rig.worker.requests)


@needs_node
async def test_vercels_sdk_runs_anthropics_tools(rig, vercel):
    insert = {"command": "insert", "path": "/memories/a", "insert_line": 0, "insert_text": "A"}
    calls = {"bash": {"command": "ls"}, "str_replace_based_edit_tool": insert, "memory": insert}
    rig.worker.queue(*(call(name, **arguments) for name, arguments in calls.items()), "Done.")
    assert json.loads(await vercel("vercel_operator.mjs", "anthropic")) == [*calls.values()]
    assert rig.prompt.count("It ran.") == 3
    assert_grows(rig.worker.requests)
