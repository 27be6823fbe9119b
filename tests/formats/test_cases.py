"""The cases, read by the scanner alone."""

import re

import pytest

from proxy.core.request import Tool
from tests.formats.reading import cases, formats, read, typed

CASES = cases("outputs.jsonl") + cases("more_outputs.jsonl")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_at_every_chunking(case):
    pair = formats(case["tool_format"], case["reasoning_format"])
    tools = [Tool(**tool["function"]) for tool in case["tools"]]
    opening = pair.reasoning.open if case["starts_in_reasoning"] else ""
    output, expected, cut = case["output"], case["expect"], case["finish"] == "length"

    whole = read(pair, [output], tools, opening, cut)
    assert (whole.thought.strip() or None) == expected["reasoning"]
    assert whole.text.strip() == expected["content"] if expected["content"] else not whole.text
    assert whole.values == [typed(**call) for call in expected["tool_calls"]]

    markers = sorted(pair.markers, key=len, reverse=True)
    tokens = re.findall("|".join([*map(re.escape, markers), "."]), output, re.DOTALL)
    halves = ([output[:at], output[at:]] for at in range(len(output)))
    for chunks in (output, tokens, *halves):
        assert read(pair, chunks, tools, opening, cut) == whole
