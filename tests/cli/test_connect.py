"""What `proxy connect` prints. `tests/clients` gives the same to the real agents."""

import asyncio
import json
import re
import subprocess
import tomllib

import pytest
import pytest_asyncio

from proxy.cli import main
from proxy.testing import ScriptedWorker, running_proxy, write_model
from tests.api.rig import shared_loop
from tests.backends.test_chat import upstream as upstream
from tests.harness import free_port

ODD = "a \"b\" 'c' $(echo d) {env:HOME} é🦆"
KEY = "alice-secret"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def url(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("connect"), context_length=131_072)
    async with ScriptedWorker(folder) as worker:
        model = {"workers": [worker.url], "tokenizer": str(folder)}
        small = {"name": "small", "aliases": [ODD, "claude-*"], "context_length": 32_768}
        models = [model | {"name": "large"}, model | small]
        async with running_proxy({"models": models, "server": {"api_keys": [KEY]}}) as url:
            yield url


async def connect(capsys, *arguments):
    capsys.readouterr()
    code = await asyncio.to_thread(main, ["connect", *map(str, arguments)])
    out, errors = capsys.readouterr()
    assert KEY not in out + errors
    return code, re.sub(r"(?m)^[\d-]+ [\d:]+ \[.*\n", "", out), errors  # Without the proxy's log.


@pytest.fixture
def printed(url, capsys):
    async def printed(*arguments):
        code, out, errors = await connect(capsys, *arguments, "--url", url, "--key", KEY)
        assert code == 0 and "PROXY_KEY" in errors
        return out

    return printed


def evaluated(script):
    """The variables of a shell that was set up for something else before."""
    before = {"PROXY_KEY": KEY, "ANTHROPIC_API_KEY": "sk"}
    lines = subprocess.check_output(["/bin/sh", "-c", f"{script}env"], env=before, text=True)
    return dict(line.split("=", 1) for line in lines.splitlines())


@shared_loop
async def test_codex_from_the_configuration(url, tmp_path, capsys):
    port = url.rpartition(":")[2]
    (path := tmp_path / "proxy.toml").write_text(f'server = {{port={port}, api_keys=["{KEY}"]}}')
    code, out, errors = await connect(capsys, "codex", "--config", path)
    assert code == 0 and "These settings are for large" in errors
    config = tomllib.loads(out)
    assert (config["model"], config["model_context_window"]) == ("large", 131_072)
    assert config["model_auto_compact_token_limit"] == 98_304
    provider = config["model_providers"][config["model_provider"]]
    assert (provider["base_url"], provider["env_key"]) == (f"{url}/v1", "PROXY_KEY")
    assert provider["model_catalog_url"] == f"{url}/v1/models"


@shared_loop
async def test_claude_code_is_told_a_window_that_it_can_work_in(url, printed):
    large = evaluated(await printed("claude"))
    assert (large["ANTHROPIC_BASE_URL"], large["ANTHROPIC_AUTH_TOKEN"]) == (url, KEY)
    assert large["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "131072" and "ANTHROPIC_API_KEY" not in large
    small = evaluated(await printed("claude", "--model", "small"))
    assert small["ANTHROPIC_DEFAULT_SONNET_MODEL"] == "small"
    assert [small[f"CLAUDE_CODE_MAX_{x}_TOKENS"] for x in ("CONTEXT", "OUTPUT")] == [
        "45768",
        "8192",
    ]


@shared_loop
async def test_opencode_gets_every_model(printed):
    models = json.loads(await printed("opencode"))["provider"]["proxy"]["models"]
    assert list(models) == ["large", "small", ODD]
    assert models["small"]["limit"] == {"context": 32_768, "output": 8192}


@shared_loop
async def test_a_name_stays_text(printed):
    assert tomllib.loads(await printed("codex", "--model", ODD))["model"] == ODD
    assert evaluated(await printed("claude", "--model", ODD))["ANTHROPIC_MODEL"] == ODD
    text = await printed("opencode", "--model", ODD)
    assert json.loads(text)["model"] == f"proxy/{ODD}"
    assert re.findall(r"\{env:\w+", text) == ["{env:PROXY_KEY"]


@shared_loop
async def test_a_fault_prints_no_settings(url, capsys):
    for arguments, cause in [
        (("--url", url), "refused (401); pass --key"),
        (("--url", url, "--key", KEY, "--model", "tiny"), "no model 'tiny'; choose from large, s"),
        (("--url", f"http://127.0.0.1:{free_port()}"), "no proxy answers at"),
    ]:
        code, out, errors = await connect(capsys, "claude", *arguments)
        assert (code, out) == (2, "") and cause in errors


@pytest.mark.parametrize("context", [4096, None])
async def test_a_model_that_is_not_open_yet_is_asked_for_its_context(upstream, capsys, context):
    upstream.models = [{"id": name, "max_model_len": context} for name in "ab"]
    async with running_proxy({"models": [{"name": "default", "workers": [upstream.url]}]}) as url:
        code, out, errors = await connect(capsys, "codex", "--url", url, "--model", "b")
    assert code == 0 and "env_key" not in out
    assert tomllib.loads(out).get("model_context_window") == context
    assert ("Set context_length on the model" in errors) == (context is None)
