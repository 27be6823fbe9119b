"""Each recovery is counted under its name. `read_any_way` holds the counts to any chunking."""

import re
from typing import get_args

import pytest

from proxy.formats.drift import Recovery
from tests.formats.reading import call, formats, read_any_way, take_recoveries, tools_for, values
from tests.formats.test_registry import MANUAL
from tests.harness import stack, tool

SENT = call("f", a="b\nc")
TOOLS = tools_for(SENT)
ARGS = SENT.arguments
BODY = f'{{"name": "f", "arguments": {ARGS}}}'
XML = "<tool_call>\n<function=f>\n%s\n</function>\n</tool_call>"
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>%s<|tool_call_end|>"
DOUBLED = f"<tool_call>{{{BODY}}}</tool_call>"


def block(body):
    return f"<tool_call>\n{body}\n</tool_call>"


DRIFTED = [
    ("other_spelling", "qwen", block(f"```json\n{BODY}\n```")),
    ("other_spelling", "qwen", block(f"[{BODY}]")),
    ("other_spelling", "qwen_xml", XML % '<parameter="a">\nb\nc\n</parameter>'),
    ("other_syntax", "qwen", block("{'name': 'f', 'arguments': {'a': 'b\\nc'}}")),
    ("other_syntax", "qwen_xml", XML % ARGS),
    ("other_syntax", "gemma4", '<|tool_call>call:f{a:"b\\nc"}<tool_call|>'),
    ("other_key", "qwen", block(BODY.replace("arguments", "parameters"))),
    ("other_key", "qwen", block(BODY.replace('"name"', '"type": "function", "function"'))),
    ("extra_key", "qwen", block(BODY[:-1] + ', "why": 1}')),
    ("extra_key", "qwen", block('{"why": 1, ' + BODY[1:])),
    ("extra_brace", "qwen", DOUBLED),
    ("extra_brace", "qwen", block(BODY + "}")),
    ("wrong_separator", "qwen", block(BODY) + "</tool_call>"),
    ("missing_opener", "jamba", f"<tool_calls>{BODY}]</tool_calls>"),
    ("missing_opener", "glm47_moe", "<tool_call>f<arg_key>a</arg_key>b\nc</arg_value></tool_call>"),
    ("missing_closer", "qwen", "<tool_call>" + BODY),
    ("missing_closer", "qwen", block(BODY[:-1])),
    ("missing_closer", "jamba", f"<tool_calls>[{BODY}]"),
    ("missing_closer", "jamba", f"<tool_calls>[{BODY}</tool_calls>"),
    ("missing_closer", "kimik2", KIMI % f"functions.f:0<|tool_call_argument_begin|>{ARGS}"),
    ("arguments_first", "qwen", block(f'{{"arguments": {ARGS}, "name": "f"}}')),
    ("arguments_in_string", "qwen", block(BODY.replace(ARGS, r'"{\"a\": \"b\\nc\"}"'))),
    ("control_character", "qwen", block(BODY.replace("\\n", "\n"))),
    ("unclosed_value", "qwen_xml", XML % "<parameter=a>\nb\nc"),
    ("unclosed_value", "gemma4", '<|tool_call>call:f{a:<|"|>b\nc}<tool_call|>'),
]


@pytest.mark.parametrize(("recovery", "format", "output"), DRIFTED)
def test_a_drifted_call_is_read_and_counted_once(recovery, format, output):
    reading = read_any_way(formats(format), output, TOOLS)
    assert (reading.values, reading.recoveries) == (values(SENT), {(format, recovery): 1})


@pytest.mark.parametrize("body", ['{"name": "f"}', '{"name": "f", "arguments": null}'])
def test_missing_arguments_are_counted(body):
    reading = read_any_way(formats("qwen"), block(body), TOOLS)
    assert reading.recoveries == {("qwen", "missing_arguments"): 1}


def test_a_name_that_is_inferred_is_counted():
    output = KIMI % f"call_1<|tool_call_argument_begin|>{ARGS}"
    assert read_any_way(formats("kimik2"), output, TOOLS).recoveries["kimik2", "missing_name"] == 1


@pytest.mark.parametrize(
    ("recovery", "format", "opening", "output"),
    [
        ("unclosed_thought", "qwen3", "<think>", "Hm." + block(BODY)),
        ("unclosed_thought", "ernie45", "<think>", "Hm.<response>So.</response>"),
        ("repeated_opener", "qwen3", "<think>", "<think>Hm.</think>So."),
        ("garbled_header", "harmony", "", "<|channel|>analysis?<|message|>Hm.<|end|>"),
        ("garbled_header", "harmony", "", "<|channel|>final?<|message|>So."),
    ],
)
def test_drift_around_a_thought_counts_under_the_reasoning_format(
    recovery, format, opening, output
):
    reading = read_any_way(formats("qwen", format), output, TOOLS, opening)
    assert reading.recoveries == {(format, recovery): 1}


@pytest.mark.parametrize(
    "output",
    [
        f"<think>{DOUBLED}</think>{block(BODY)}",
        block('{{"name": 1}}') + block(BODY),
        block(BODY) + ', <tool_call>{{"name": 1}}',
    ],
)
def test_what_proves_to_be_no_call_counts_nothing(output):
    reading = read_any_way(formats("qwen", "qwen3"), output, TOOLS)
    assert (reading.values, reading.recoveries) == (values(SENT), {})


def test_a_closer_that_ends_the_turn_is_not_missed():
    pair = formats("harmony", "harmony")
    output = pair.tool.write([SENT]).removesuffix("<|call|>")
    assert not read_any_way(pair, output, TOOLS).recoveries


@pytest.mark.parametrize(
    "middleware", [{}, {"tool_calls": {"enabled": False}}], ids=["extracted", "checked"]
)
async def test_a_served_reply_counts_once_and_the_start_counts_nothing(model, middleware):
    take_recoveries()
    async with stack(model, DOUBLED, middleware=middleware) as proxy:
        await proxy.chat(tools=[tool("f")], tool_choice="required")
        metrics = await (await proxy.http.get("/metrics")).text()
    assert re.findall("^proxy_parse_recoveries_total(.*)", metrics, re.MULTILINE) == [
        '{format="qwen",recovery="extra_brace"} 1.0'
    ]


def test_the_manual_names_every_recovery():
    section = MANUAL.partition("## Watching for drift")[2].partition("\n## ")[0]
    assert tuple(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == get_args(Recovery)
