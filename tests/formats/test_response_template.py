"""A model's own description of its output."""

import pytest

from proxy.core.errors import ConfigError
from proxy.formats import from_response_template
from tests.formats.reading import call, read_any_way, tools_for, values

TIDE = call("get_tide", port="Cork", days=2)
NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
XML = {"content": "xml-inline", "transform": NAMED, "repeats": True}
JSON = {"content": "json", "repeats": True}


def shipped(**fields):
    return from_response_template({"start_anchor": "assistant\n", "fields": fields})


def keyed(name, arguments):
    return {"function": {"name": f"{{{name}}}", "arguments": f"{{{arguments}}}"}}


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("qwen", {**JSON, "open_pattern": r"\s*<tool_call>", "close": "</tool_call>"}),
        (
            "qwen_xml",
            {
                **XML,
                "open_pattern": r"<tool_call>\s*<function=(?P<name>\w+)>",
                "close": "</tool_call>",
                "content_args": {
                    "tag_pattern": r"<parameter=(?P<key>\w+)>\s*(?P<value>.*?)\s*</parameter>"
                },
            },
        ),
        (
            "cohere",
            {
                "content": "json",
                "open": "<|START_ACTION|>",
                "close": "<|END_ACTION|>",
                "transform_each": True,
                "transform": keyed("tool_name", "parameters"),
            },
        ),
        (
            "harmony",
            {
                **JSON,
                "open_pattern": r"<\|channel\|>\w+ to=functions\.(?P<name>\w+).*?<\|message\|>",
                "close": "<|call|>",
                "transform": NAMED,
            },
        ),
        (
            "gemma4",
            {
                **JSON,
                "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
                "close": "<tool_call|>",
                "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
                "transform": NAMED,
            },
        ),
    ],
)
def test_a_known_family_is_recognised(name, field):
    thought = {"open_pattern": r"(?:^|<think>\s*)", "close": "</think>"}
    pair = shipped(tool_calls=field, thinking=thought, content={"close": ["<eos>", "<eot>"]})
    assert (pair.tool.name, pair.reasoning.name) == (name, "qwen3")


@pytest.mark.parametrize(
    ("field", "written"),
    [
        (
            {
                **JSON,
                "open": "<do>",
                "close": "</do>",
                "transform": keyed("content.tool", "content.input"),
            },
            '<do>{"tool": "get_tide", "input": {"port": "Cork", "days": 2}}</do>',
        ),
        (
            {"content": "json", "open": ["<do>", "<run>"], "close": "</do>"},
            '<run>[{"name": "get_tide", "arguments": {"port": "Cork", "days": 2}}]</do>',
        ),
        (
            {
                **JSON,
                "open_pattern": r"CALL\s+(?P<name>[\w.-]+)\s*:",
                "close_pattern": r"\s*END",
                "transform": NAMED,
            },
            'CALL get_tide : {"port": "Cork", "days": 2} END',
        ),
        (
            {
                **XML,
                "open_pattern": r'<do>\s*<use name="(?P<name>[^"]+)">',
                "close": "</do>",
                "content_args": {"tag_pattern": r"<a (?P<key>\w+)>\s*(?P<value>.*?)\s*</a>"},
            },
            '<do><use name="get_tide"><a port>\nCork\n</a> <a days>2</a></use></do>',
        ),
        (
            {"content": "python-call-list", "open": "<do>", "close": "</do>"},
            "<do>[get_tide(port='Cork', days=2)]</do>",
        ),
    ],
)
def test_a_new_family_is_read(field, written):
    thought, content = {"open": "<hm>", "close": "</hm>"}, {"open": "<say>", "close": "</say>"}
    pair = shipped(tool_calls=field, reasoning_content=thought, content=content)
    for calls in (written, pair.tool.write([TIDE])):
        reading = read_any_way(pair, f"<hm>So.</hm><say>Wait.</say>{calls}", tools_for(TIDE))
        assert (reading.thought, reading.text, reading.values) == ("So.", "Wait.", values(TIDE))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tool_calls": {"open": "<do>", "close": "</do>", "content": "kv-lines"}}, "kv-lines"),
        ({"tool_calls": {**JSON, "open_pattern": "<do[0-9]+>"}}, "more than markers"),
        ({"tool_calls": {**JSON, "open_pattern": "("}}, "malformed"),
        ({"tool_calls": {**JSON, "open_pattern": r"(?P<name>\w+)="}}, "needs a marker"),
        ({"citations": {"open": "<cite>"}}, "citations"),
        ({"thinking": {"close": "</hm>"}}, "two literal markers"),
        ({"thinking": 3}, "malformed"),
    ],
)
def test_what_cannot_be_expressed_is_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        shipped(**fields)
