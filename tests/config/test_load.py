import re
import tomllib

import pytest
import yaml
from pydantic import BaseModel

from proxy.config.hints import tables_in
from proxy.config.load import read_file, validate
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from tests.harness import ROOT

MODEL = '[[models]]\nname = "m"\nworkers = ["http://127.0.0.1:8000"]\n'


def load(folder, text):
    path = folder / "proxy.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return validate(read_file(path), folder)


def test_a_file_as_people_save_it(tmp_path):
    plain = load(tmp_path, MODEL)
    assert load(tmp_path, "\ufeff" + MODEL.replace("\n", "\r\n")) == plain
    for ending in "/", "/v1", "/v1/":
        assert load(tmp_path, MODEL.replace("8000", "8000" + ending)) == plain


def test_the_environment_overrides_one_key_and_expands_in_strings(tmp_path, monkeypatch):
    monkeypatch.setenv("PROXY_SERVER__PORT", "9000")
    monkeypatch.setenv("PROXY_MIDDLEWARE__REASONING__ENABLED", "false")
    monkeypatch.setenv("KEY", "s3cret")
    server = '[server]\nport = 1\nhost = "${NO_HOST:-::1}"\napi_keys = ["${KEY}", "$${KEY}"]\n'
    settings = load(tmp_path, server + MODEL)
    assert (settings.server.host, settings.server.port) == ("::1", 9000)
    assert [key.get_secret_value() for key in settings.server.api_keys] == ["s3cret", "${KEY}"]
    assert not settings.middleware.reasoning.enabled
    assert "s3cret" not in repr(settings)


def test_relative_paths_start_at_the_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "chat.jinja").touch()
    [model] = load(tmp_path, MODEL + 'tokenizer = "model"\nchat_template = "chat.jinja"').models
    assert (model.tokenizer, model.chat_template) == (f"{tmp_path}/model", tmp_path / "chat.jinja")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "models: this key is required"),
        ("[server\n", "is not valid TOML"),
        (
            MODEL.replace(" = ", " =\xa0"),
            "(at line 2, column 7); the character there is a NO-BREAK",
        ),
        (MODEL.replace('"m"', "“m”"), "LEFT DOUBLE QUOTATION MARK"),
        (MODEL.encode("utf-16"), "is not UTF-8 text"),
        (MODEL + "[sever]\n", "sever: unknown key; did you mean server?"),
        (
            MODEL + "tokeniser = 's3cret'",
            "models[0].tokeniser: unknown key; did you mean tokenizer?",
        ),
        (MODEL + "[middleware.mcp]\nmax_round = 1", "did you mean max_rounds?"),
        (MODEL + "[mcp.servers.time]\ncomand = 's3cret'", "did you mean command?"),
        (MODEL + "[server]\nport = 'many'", "server.port: Input should be a valid integer"),
        (MODEL + "[server]\napi_keys = 's3cret'", "server.api_keys: should be a list"),
        (MODEL + "[server]\napi_keys = ['${UNSET_KEY}']", "UNSET_KEY is not set"),
        (MODEL + "chat_template = 'gone.jinja'", "models[0].chat_template: there is no file at"),
        (MODEL + "tokenizer = './gone'", "models[0].tokenizer: there is no folder at"),
        (MODEL.replace("[[models]]", "[models]"), "models: should be a list"),
        (MODEL.replace("http://", "ftp://me:s3cret@"), "models[0].workers[0]: "),
        (MODEL + "[limits]\nsend_timeout = inf", "limits.send_timeout: Input should be a finite"),
        (MODEL + "[server]\nhost = '${NO_HOST:-}'", "server.host: "),
        (MODEL + '[telemetry]\nheaders.key = "s3cret\\nb"', "telemetry.headers.key: "),
        (MODEL + MODEL, "'m' is used twice"),
        ("_env_file = 's3cret'\n" + MODEL, "_env_file: unknown key"),
    ],
)
def test_a_fault_gets_one_line_that_names_it(tmp_path, text, message):
    with pytest.raises(ConfigError) as fault:
        load(tmp_path, text)
    assert message in str(fault.value)
    assert "\n" not in str(fault.value) and "s3cret" not in str(fault.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("PROXY_SERVER__PORT", "should be a valid integer"),
        ("PROXY_SERVER__PROT", "did you mean port?"),
        ("PROXY_SEVER__PORT", "did you mean SERVER?"),
        ("PROXY_SERVER__API_KEYS", "written as JSON"),
        ("PROXY_SERVER", "written as JSON"),
        ("PROXY_MODELS__0__NAME", "should be a list"),
    ],
)
def test_a_fault_in_a_variable_names_the_variable(tmp_path, monkeypatch, name, message):
    monkeypatch.setenv("PROXY_PORT_80_TCP", "another program's")
    monkeypatch.setenv("PROXY_UPSTREAM__URL", "another program's")
    monkeypatch.setenv(name, "s3cret")
    with pytest.raises(ConfigError) as fault:
        load(tmp_path, MODEL)
    assert name in str(fault.value) and message in str(fault.value)
    assert "s3cret" not in str(fault.value)


def keys(table: type[BaseModel]):
    for name, field in table.model_fields.items():
        inner = list(tables_in(field.annotation))
        yield from (key for each in inner for key in keys(each))
        yield field.alias or name


def test_the_reference_names_every_key():
    page = (ROOT / "docs/configuration.md").read_text()
    named = {word for code in re.findall(r"`([^`\n]+)`", page) for word in re.findall(r"\w+", code)}
    assert set(keys(Settings)) - named == set()


def test_the_example_configurations_load(tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", "key")
    monkeypatch.setenv("STORE_URL", "redis://127.0.0.1:6379")
    (tmp_path / "keys").write_text("key")
    files = [path for path in ROOT.glob("examples/**/*.toml") if path.name != "pyproject.toml"]
    examples = [(read_file(path), path.parent) for path in files]
    for path in ROOT.glob("examples/kubernetes/*.yaml"):
        for manifest in yaml.safe_load_all(path.read_text()):
            if manifest["kind"] == "ConfigMap":
                text = manifest["data"]["proxy.toml"].replace("/etc/proxy-keys/", "")
                examples.append((tomllib.loads(text), tmp_path))
    assert len(examples) >= 4
    for values, folder in examples:
        assert validate(values, folder).models
