import json

import pytest
from structlog.testing import capture_logs

from proxy.config.slips import check_variables
from proxy.core.errors import ConfigError
from proxy.server.guard import Guard
from proxy.testing import ScriptedWorker
from tests.config.test_load import MODEL, load
from tests.harness import command
from tests.server.reloading import following, mcp_server, models, until


@pytest.mark.parametrize(
    "key",
    [
        *("$API_KEY", " $API_KEY ", "sk-$API_KEY", "$(API_KEY)", "%API_KEY%", "{API_KEY}"),
        *("{{ API_KEY }}", "${API_KEY", "${ API_KEY }", "${env:API_KEY}", "$env:API_KEY"),
        *("{$API_KEY}", "${API-KEY}", "${{ env.API_KEY }}", "${UNSET:-$API_KEY}"),
    ],
)
@pytest.mark.parametrize("table", ["[server]", '[[callers]]\nname = "ann"'])
def test_the_name_of_a_variable_is_no_key(tmp_path, table, key):
    with pytest.raises(ConfigError, match=r'api_keys = \["\$\{API_KEY\}"\]'):
        load(tmp_path, f'{MODEL}{table}\napi_keys = ["good", "{key}"]')


@pytest.mark.parametrize("key", ["$API_KEY", "${API_KEY}"])
def test_nor_is_it_where_nothing_is_replaced(tmp_path, monkeypatch, key):
    (tmp_path / "keys").write_text(f"good\r\n{key}\r\n")
    with pytest.raises(ConfigError, match=r"server\.api_key_files: .*\$\{API_KEY\}"):
        Guard(load(tmp_path, MODEL + '[server]\napi_key_files = ["keys"]').server)
    monkeypatch.setenv("PROXY_SERVER__API_KEYS", json.dumps([key]))
    with pytest.raises(ConfigError, match=r"server\.api_keys: .*\$\{API_KEY\}"):
        load(tmp_path, MODEL)


def test_real_keys_may_hold_such_signs(tmp_path, monkeypatch):
    monkeypatch.setenv("ODD", "$REALLY_THIS")
    keys = ["$2b$12$abcDEF", "$ecretPassw0rd", "pa$$word", "$K9X2M7Q4", "%x7Gq%", "a$B_C", "KEY"]
    server = load(tmp_path, f"{MODEL}[server]\napi_keys = {json.dumps([*keys, '${ODD}'])}").server
    assert [key.get_secret_value() for key in server.api_keys] == [*keys, "$REALLY_THIS"]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("PROXY_SERVER_API_KEYS", "SERVER__API_KEYS"),
        ("proxy_server_api_key", "SERVER__API_KEYS"),
        ("PROXY_SERVER_API__KEYS", "SERVER__API_KEYS"),
        ("PROXY_API_KEYS", "SERVER__API_KEYS"),
        ("PROXY_SERVER_PORT", "SERVER__PORT"),
        ("PROXY_MIDDLEWARE_MCP_ENABLED", "MIDDLEWARE__MCP__ENABLED"),
        ("PROXY_MCP_SERVERS_CLOCK_DENY", "MCP__SERVERS__CLOCK__DENY"),
    ],
)
def test_a_variable_that_nearly_names_a_key_is_refused(tmp_path, monkeypatch, name, meant):
    monkeypatch.setenv(name, "s3cret")
    with pytest.raises(ConfigError, match=f"^{name} .*did you mean PROXY_{meant}\\?") as fault:
        check_variables(load(tmp_path, MODEL + mcp_server("clock")))
    assert "s3cret" not in str(fault.value)


def test_other_variables_are_left_alone(tmp_path, monkeypatch):
    others = {"KEY": "k", "API_KEY": "k", "URL": "u", "HOST": "h", "MODEL": "m", "LOG_LEVEL": "x"}
    for service in "", "SERVER_", "STORE_", "MCP_":
        link = "tcp://10.0.0.1:80"
        others |= {f"{service}PORT": link, f"{service}PORT_80_TCP_PORT": "80"}
        others |= {f"{service}SERVICE_HOST": "10.0.0.1", f"{service}SERVICE_PORT": "80"}
    others |= {"STORE_URL": "redis://127.0.0.1", "SERVER_HOST": "127.0.0.1"}
    others |= {"STORE_TTL": "5", "STORE__TTL": "5"}
    for name, value in others.items():
        monkeypatch.setenv(f"PROXY_{name}", value)
    settings = load(tmp_path, MODEL + '[store]\nurl = "${PROXY_STORE_URL}"')
    check_variables(settings)
    assert settings.store.ttl == 5


@pytest.mark.parametrize(
    ("text", "ending"),
    [
        (MODEL + "api_key = 'k'", "it belongs in [models.connection]"),
        (MODEL + "temperature = 1", "it belongs in [models.sampling]"),
        (MODEL + "port = 1", "it belongs in [server]"),
        ("port = 1\n" + MODEL, "it belongs in [server]"),
        ("api_keys = []\n" + MODEL, "it belongs in [server] or in [[callers]]"),
        (MODEL + "[server]\napi_key = 'k'", "did you mean api_keys?"),
        (MODEL + "[server]\nrequests_per_minute = 1", "it belongs in [[callers]]"),
        (MODEL + "[mcp]\ndeny = []", "it belongs in [mcp.servers.NAME]"),
        (MODEL + "[server]\ntokenizers = 'x'", "it belongs in [[models]] as tokenizer"),
        (MODEL + "[server]\nbanana = 1", "unknown key"),
    ],
)
def test_a_key_in_the_wrong_table_is_told_its_place(tmp_path, text, ending):
    with pytest.raises(ConfigError) as fault:
        load(tmp_path, text)
    assert str(fault.value).endswith(ending)


@pytest.mark.parametrize("number", ["NaN", "Infinity"])
def test_a_timeout_that_is_no_number_is_named(tmp_path, number):
    server = f'{{"command": "time", "timeout": {number}}}'
    (tmp_path / "mcp.json").write_text(f'{{"mcpServers": {{"time": {server}}}}}')
    with pytest.raises(ConfigError, match=r"time\.timeout: Input should be a finite number"):
        load(tmp_path, MODEL + '[mcp]\nconfig = "mcp.json"')


async def test_a_rule_that_matches_no_tool_is_a_warning(model, tmp_path):
    def text(rules):
        return models(model, worker) + mcp_server("convert_time", rules)

    def warned():
        return [line["cause"] for line in logs if line["event"] == "mcp rule has no effect"]

    denied = "'convert-time' in deny matches no tool; the nearest is 'convert_time'"
    asked = "'Shift*' in ask matches no tool; the nearest is 'shift'"
    async with ScriptedWorker(model, respond=lambda _: "Noon.") as worker:
        with capture_logs() as logs:
            async with following(tmp_path, text('deny = ["convert-time"]')) as served:
                await until(warned)
                rules = 'aliases.convert_time = "shift"\nask = ["shift", "conv*", "Shift*"]'
                assert await served.reload(text(rules)) is None
                await until(lambda: len(warned()) > 1)
        assert warned() == [denied, asked]
        env = {"PROXY_STORE__PATH": str(tmp_path / "store.db")}
        code, out, _ = await command("check", cwd=tmp_path, env=env)
        assert code == 0 and f"warn  MCP server convert_time: {asked}" in out
        code, _, errors = await command(cwd=tmp_path, env={"PROXY_SERVER_API_KEYS": '["a"]'})
        assert code != 0 and "did you mean PROXY_SERVER__API_KEYS?" in errors
