import json

import pytest

from proxy.config.load import validate
from proxy.core.errors import ConfigError
from tests.harness import ROOT

TIME = {"command": "mcp-server-time", "args": ["--local-timezone", "UTC"]}


@pytest.fixture
def load(tmp_path):
    def load(document=None, path="mcp.json", **mcp):
        if document is not None:
            text = document if isinstance(document, str) else json.dumps(document)
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_bytes(text.encode())
            mcp["config"] = path
        models = [{"name": "m", "workers": ["grpc://127.0.0.1:1"]}]
        return validate({"models": models, "mcp": mcp}, tmp_path).mcp.servers

    return load


def test_a_file_as_an_editor_saves_it(load, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "t0ken")
    text = """\ufeff{
      // A comment, with "quotes
      "inputs": [],
      "servers": {
        "git": {"type": "stdio", "command": "git-mcp", "args": ["${workspaceFolder}", "a,]", 1,],
                "autoApprove": [], "disabledTools": ["git_reset"], "timeout": 30000,},
        /* Not set up yet. */
        "off": {"disabled": true, "command": "${UNSET}"},
        "docs": {"type": "streamable-http", "url": "https://docs.example//mcp", "timeout": 90,
                 "defer": true, "description": "Prices in ${dollars}",
                 "headers": {"Authorization": "Bearer ${env:TOKEN}", "X-B": "${TOKEN}"}},
      },
    }""".replace("\n", "\r\n")
    servers = load(text, ".vscode/mcp.json")
    assert list(servers) == ["git", "docs"]
    git, docs = servers.values()
    assert (git.args, git.deny, git.timeout) == ((str(tmp_path), "a,]", "1"), ("git_reset",), 30)
    assert (docs.url, docs.transport, docs.timeout) == ("https://docs.example//mcp", "http", 90)
    assert docs.headers == {"authorization": "Bearer t0ken", "x-b": "t0ken"}
    assert (docs.defer, docs.description) == (True, "Prices in ${dollars}")
    assert "t0ken" not in repr(servers)


def test_the_keys_of_other_editors(load, tmp_path):
    (tmp_path / ".env").write_text('# Keys\nexport A="a ${b}"\nB=file\n')
    keys = {"type": "local", "tools": ["get_*"], "watchPaths": [], "env": {"B": "own"}}
    entry = TIME | keys | {"envFile": "${workspaceFolder}/.env"}
    [time] = load({"mcpServers": {"time": entry}}, ".cursor/mcp.json").values()
    assert (time.transport, time.allow) == ("stdio", ("get_*",))
    assert time.env == {"A": "a ${b}", "B": "own"}


def test_a_table_adds_to_the_files_server_of_the_same_name(load, tmp_path):
    tables = {"time": {"deny": ["convert_time"]}, "spare": {"enabled": False}, "more": TIME}
    servers = load({"mcpServers": {"time": TIME, "spare": TIME}}, "sub/mcp.json", servers=tables)
    assert list(servers) == ["time", "more"]
    assert (servers["time"].command, servers["time"].deny) == (TIME["command"], ("convert_time",))
    assert (servers["time"].cwd, servers["more"].cwd) == (tmp_path / "sub", tmp_path)


def test_the_example_file_loads(load):
    assert list(load(config=str(ROOT / "examples/mcp.json"))) == ["time", "git"]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("", "not valid JSON"),
        ('/* two\nlines */ {"servers": {\n"a": x}}', "line 3 column 6"),
        ([], 'one object named "mcpServers" or "servers"'),
        ({"time": TIME}, 'one object named "mcpServers" or "servers"'),
        ('{"servers": {"a": {"command": "x"}, "a": {"command": "y"}}}', "'a' twice"),
        ({"servers": {"a": "x"}}, "server a: should be an object"),
        ({"servers": {"a": TIME | {"denny": ["x"]}}}, "did you mean deny"),
        ({"servers": {"a": TIME | {"disabled": "false"}}}, "true or false"),
        ({"servers": {"a": {"command": "${NO_SUCH_VARIABLE}"}}}, "NO_SUCH_VARIABLE is not set"),
        ({"servers": {"a": {"command": "${input:key}"}}}, "only an editor"),
        ({"servers": {"a": TIME | {"envFile": "absent"}}}, "server a: cannot read .*absent"),
        ({"servers": {"a": {}}}, "either command or url"),
        ({"servers": {"a": TIME | {"type": "sse"}}}, "sse transport needs a url"),
        ({"servers": {"a": TIME | {"headers": {"a": "b"}}}}, "headers goes only with url"),
        ({"servers": {"a": {"url": "localhost:8000"}}}, "starts with http"),
        ({"servers": {"a": TIME | {"aliases": {"a": "c", "b": "c"}}}}, "same alias"),
    ],
)
def test_a_fault_is_named(load, document, message):
    with pytest.raises(ConfigError, match=message):
        load(document)


def test_a_missing_file_is_named(load):
    with pytest.raises(ConfigError, match=r"cannot read .*absent\.json"):
        load(config="absent.json")


def test_oauth_as_editors_write_it(load):
    url, client = "https://docs.example/mcp", {"clientId": "c", "callbackPort": 8123}
    entries = {"a": client, "b": {"enabled": True, "scopes": "x y"}, "c": {"enabled": False}}
    servers = load({"mcpServers": {k: {"url": url, "oauth": v} for k, v in entries.items()}})
    a, b, c = (server.oauth for server in servers.values())
    assert (a.client_id, a.redirect_uri) == ("c", "http://localhost:8123/callback")
    assert (b.scopes, c) == (("x", "y"), None)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"url": None, "command": "x"}, "oauth goes only with url"),
        ({"url": "https://me:hush@docs.example"}, "no user or password"),
        ({"headers": {"Authorization": "hush"}}, "oauth sets the Authorization header"),
        ({"forward_headers": ["authorization"]}, "oauth sets the Authorization header"),
        ({"oauth": {"client_id": "c", "client_secret": "hush"}}, "needs client_id, and issuer"),
        ({"oauth": {"grant": "client_credentials"}}, "needs client_id and issuer"),
        ({"oauth": {"redirect_uri": "https://docs.example"}}, "should be a local URL"),
        ({"oauth": {"scope": "x"}}, "did you mean scopes"),
    ],
)
def test_oauth_settings_that_cannot_work(load, keys, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        load(servers={"docs": {"url": "https://docs.example/mcp", "oauth": True} | keys})
    assert "hush" not in str(raised.value)
