import asyncio
import os
import shutil
import subprocess
import sys

from proxy.testing import ScriptedWorker
from tests.harness import ROOT, call, server


async def test_the_example_runs_the_real_time_and_git_servers_and_asks_first(model, tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=T", "-c", "user.email=t@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "Raise the anchor")
    examples = shutil.copytree(ROOT / "examples", tmp_path / "examples")
    repository = str(tmp_path.resolve())
    replies = [
        call("now", timezone="Asia/Tokyo") + call("git_log", repo_path=repository),
        call("git_create_branch", repo_path=repository, branch_name="trial"),
        "The branch is there.",
    ]
    async with ScriptedWorker(model, *replies) as worker:
        config = (examples / "mcp.toml").read_text()
        config = config.replace("[[models]]", f"[[models]]\ntokenizer = '{model}'")
        async with server(examples, config=config, env={"WORKER": worker.url}) as proxy:
            printed = await asyncio.to_thread(
                subprocess.check_output,
                [sys.executable, examples / "mcp_approval.py"],
                input="y\n",
                text=True,
                cwd=tmp_path,
                env=os.environ | {"OPENAI_BASE_URL": f"{proxy.url}/v1"},
            )
            log = await proxy.stop()

    assert "Run git_create_branch" in printed and printed.endswith("The branch is there.\n")
    assert "trial" in git("branch") and "git_reset" not in worker.requests[0].text
    assert "+09:00" in worker.requests[1].text and "Raise the anchor" in worker.requests[1].text
    audit = [(line["tool"], line["outcome"]) for line in log if line["event"] == "mcp tool call"]
    tools = ["get_current_time", "git_create_branch", "git_log"]
    assert sorted(audit) == [(tool, "ok") for tool in tools]
