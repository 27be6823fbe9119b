"""Names, families that an operator declares, and the table in the manual."""

import re
import tomllib
from pathlib import Path

import pytest
from pydantic import ValidationError

from proxy.config.formats import FormatsSettings
from proxy.core.errors import ConfigError
from proxy.core.items import Turn
from proxy.formats import Formats, Registry
from proxy.formats.families import REASONING_FORMATS, TOOL_FORMATS
from tests.formats.reading import REGISTRY, call, read_any_way, tools_for, values

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
CALLS = (call("get_tide", port="Cork", days=2, more={"a": [True]}), call("bell"))


def declare(**table):
    return Registry(FormatsSettings(tools={"mine": table})).tool("mine")


def test_no_name_is_used_twice():
    for forms in (TOOL_FORMATS, REASONING_FORMATS):
        find = REGISTRY.tool if forms is TOOL_FORMATS else REGISTRY.reasoning
        for form in forms:
            assert {find(name).name for name in (form.name, *form.aliases)} == {form.name}


def test_a_name_means_what_it_does_for_other_servers():
    tools = {"hermes": "qwen", "GPT-OSS": "harmony", "deepseek_v3": "deepseek", "glm": "glm45_moe"}
    tools |= {"step3p5": "qwen_xml", "minimax-m3-nom": "minimax_m3", "nemotron": "qwen_xml"}
    assert {name: REGISTRY.tool(name).name for name in tools} == tools
    assert REGISTRY.reasoning("deepseek_v3").name == "deepseek_v31"
    assert REGISTRY.tool("passthrough") is REGISTRY.reasoning("passthrough") is None


@pytest.mark.parametrize("name", ["muse_glimmer", "beam", "ergo", "minimax-append-think"])
def test_a_parser_that_is_not_read_points_to_the_chat_protocol(name):
    for find in (REGISTRY.tool, REGISTRY.reasoning):
        with pytest.raises(ConfigError, match=f"'{name}'.*protocol = \"chat\""):
            find(name)


def test_a_misspelt_name_gets_its_nearest_match():
    with pytest.raises(ConfigError, match="did you mean 'hermes'"):
        REGISTRY.tool("hermse")


@pytest.mark.parametrize(
    "table",
    [
        {},
        {"block": ["<c>", "</c>"], "name_key": "tool-name", "arguments_key": "input"},
        {"section": ["CALLS:", ""], "listed": True, "separator": ","},
        {"block": ["<c>", "</c>"], "head": "{name}|", "separator": " & "},
        {"head": "Action: {name}\nAction Input: ", "separator": "\n"},
        {"section": ["<c>", "</c>"], "head": "fn {name}: ", "tail": "!", "separator": "\n"},
        {"syntax": "python", "head": "{name}", "listed": True, "separator": ", "},
        {"syntax": "python", "head": "{name}", "block": ["@@", "@@"]},
        {"syntax": "gemma", "head": "<c>{name}", "tail": "</c>", "token": "<q>"},
        {"syntax": "elements", "head": "§<do {name}>", "tail": "§</do>", "token": "§"},
        {
            "syntax": "parameters",
            "head": "<{name}>",
            "tail": "</>",
            "parameter": ["[{key}]", "[/]"],
        },
        {
            "syntax": "parameters",
            "head": "«{name}»",
            "tail": "«»",
            "parameter": ["‹{key}:{type}›", "‹›\n"],
        },
    ],
)
def test_a_declared_family_reads_what_it_writes(table):
    pair = Formats(declare(**table))
    reading = read_any_way(pair, "Well. " + pair.tool.write(CALLS), tools_for(*CALLS))
    assert (reading.text, reading.values) == ("Well. ", values(*CALLS))


@pytest.mark.parametrize("parameter", [["{key}=", ";"], ["{key}: ", "\n;"], ["{key}=<<", ">>\n"]])
@pytest.mark.parametrize("text", ["hello world", "x=1 y: 2", " indented"])
def test_a_declared_parameter_may_start_with_its_key(parameter, text):
    table = {"syntax": "parameters", "block": ["<c>", "</c>"], "head": "{name}\n"}
    settings = FormatsSettings(tools={"own": table | {"parameter": parameter}})
    pair = Formats(Registry(settings).tool("own"))
    sent = call("f", a=text, b=3)
    assert read_any_way(pair, pair.tool.write([sent]), tools_for(sent)).values == values(sent)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"syntax": "python"}, "head needs {name}"),
        ({"head": "{name}:"}, "a marker must come before"),
        ({"head": "<{name}>", "syntax": "parameters"}, "go together"),
        ({"head": "<{name}>", "syntax": "parameters", "parameter": ["<a>", "</a>"]}, "needs {key}"),
        ({"head": "<{name}>", "syntax": "parameters", "parameter": ["{key}=", ";"]}, "need a tail"),
        ({"token": "<q>"}, "token goes together"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(table, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        declare(**table)


def test_a_reserved_name_is_refused():
    with pytest.raises(ConfigError, match="cannot be named 'auto'"):
        Registry(FormatsSettings(tools={"auto": {}}))


def test_the_family_declared_in_the_manual_works():
    declaration = re.search(r"```toml\n(\[formats.*?)```", MANUAL, re.DOTALL)[1]
    registry = Registry(FormatsSettings(**tomllib.loads(declaration)["formats"]))
    pair = Formats(registry.tool("acme"), registry.reasoning("acme"))
    sent = call("get_tide", port="Cork")
    output = re.search(r"```text\n(<plan>.*?)\n```", MANUAL, re.DOTALL)[1]
    assert pair.write(Turn("Look it up.", "", (sent,))) == output
    reading = read_any_way(pair, output, tools_for(sent))
    assert (reading.thought, reading.values) == ("Look it up.", values(sent))


def test_the_manual_lists_every_format():
    rows = [f"| `{name}` | {models} | {aliases} |" for _, name, aliases, models in REGISTRY.rows()]
    tables = MANUAL.partition("## Tool formats")[2].partition("## How output is read")[0]
    assert re.findall(r"^\| `.*", tables, re.MULTILINE) == rows
