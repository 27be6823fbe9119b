"""What every format sets right: a value's type, wrapped arguments, and a call after a bad one."""

import json
import random
import re

import pytest

from proxy.core.request import Tool
from tests.formats.reading import (
    call,
    each_tool,
    formats,
    read,
    read_any_way,
    tools_for,
    values,
)
from tests.formats.test_properties import chunked

BOOK = call("book", code="12", days=2, paid=False, rate=0.5, crew=[1, 2], at={"hour": 9}, on="true")
NEXT = call("next", port="Cork", days=3)
TOOLS = tools_for(BOOK, NEXT)


def mistyped(rng, value):
    if isinstance(value, str):
        return json.loads(value)
    if isinstance(value, dict) and rng.random() < 0.5:
        return {key: mistyped(rng, member) for key, member in value.items()}
    if isinstance(value, list) and rng.random() < 0.5:
        return [mistyped(rng, member) for member in value]
    return json.dumps(value)


@each_tool()
def test_the_schema_decides_each_type(pair):
    rng = random.Random(pair.tool.name)
    for share in (0.5, 1):
        arguments = json.loads(BOOK.arguments).items()
        claimed = {key: mistyped(rng, x) if rng.random() < share else x for key, x in arguments}
        output = pair.tool.write([call("book", **claimed), NEXT])
        assert read(pair, chunked(rng, output), TOOLS).values == values(BOOK, NEXT), output


@each_tool()
def test_a_lone_arguments_parameter_is_unwrapped_unless_it_is_declared(pair):
    def reading(tools, **arguments):
        return read_any_way(pair, pair.tool.write([call("next", **arguments)]), tools)

    inner = {"port": "Cork", "days": "3"}
    for wrapped in (inner, json.dumps(inner)):
        unwrapped = reading(TOOLS, arguments=wrapped)
        assert unwrapped.values == values(NEXT)
        assert (pair.tool.name, "wrapped_arguments") in unwrapped.recoveries
    declared = call("next", arguments=inner)
    assert reading(tools_for(declared), arguments=inner).values == values(declared)
    beside = {"arguments": {"port": "Cork"}, "days": 3}
    assert reading(TOOLS, **beside).values == values(call("next", **beside))


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "integer"}, ' "2" ', " 2 "),
        ({"type": "integer"}, '"two"', None),
        ({"type": "integer"}, '""', None),
        ({"type": "integer"}, '"true"', None),
        ({"type": ["integer", "null"]}, '"null"', "null"),
        ({"type": ["integer", "string"]}, '"2"', None),
        ({"anyOf": [{"type": "integer"}, {"minLength": 1}]}, '"2"', None),
        ({"items": {"type": "string"}}, '"[1]"', None),
        ({"type": "array"}, r'"[\"\ud83d\"]"', r'["\ud83d"]'),
        ({"enum": [1, 2]}, '"2"', "2"),
        ({"type": "string"}, "1.50", '"1.50"'),
        ({"type": "string"}, "null", None),
        ({"type": "string"}, '["Cork"]', None),
    ],
)
def test_only_a_value_that_spells_the_wanted_type_is_changed(schema, written, expected):
    tools = [Tool("f", parameters={"properties": {"a": schema}})]
    output = f'<tool_call>{{"name": "f", "arguments": {{"a":{written}}}}}</tool_call>'
    reading = read_any_way(formats("qwen"), output, tools)
    assert reading.calls == [("f", f'{{"a":{expected or written}}}', True)]
    assert reading.recoveries == ({("qwen", "wrong_type"): 1} if expected else {})


def test_text_between_tags_is_a_string_if_the_schema_says_so():
    pair, tools = formats("deepseek_v4"), tools_for(call("f", text=""))
    output = pair.tool.write([call("f", text={"a": 1})])
    assert read_any_way(pair, output, tools).values == values(call("f", text='{"a": 1}'))


def damaged(pair, text):
    """The text with each of its pieces lost or doubled, and stopped after each."""
    markers = map(re.escape, sorted(pair.markers, key=len, reverse=True))
    parts = re.findall("|".join([*markers, r"\w+", "."]), text, re.DOTALL)
    for at in range(2, len(parts) - 1):
        for rest in (parts[at + 1 :], [parts[at], *parts[at:]], parts[-1:]):
            yield "".join(parts[:at] + rest)


@each_tool()
def test_a_malformed_call_does_not_spoil_the_next(pair):
    first, form, rng = call("f", a="x y", b=[1, {"c": "z"}]), pair.tool, random.Random(0)
    written, tools = form.syntax.write(json.loads(first.arguments)), tools_for(first, NEXT)
    for arguments in rng.sample(list(damaged(pair, written)), 6):
        output = form.write([NEXT, first, NEXT]).replace(written, arguments)
        reading = read(pair, [output], tools)
        name, arguments, complete = reading.calls[-1]
        assert len(reading.calls) > 1 and complete, output
        assert (name, json.loads(arguments)) == (NEXT.name, json.loads(NEXT.arguments)), output
        assert read(pair, chunked(rng, output), tools) == reading, output


@each_tool(lambda tool: tool.marked)
def test_a_call_whose_name_is_garbled_does_not_spoil_the_next(pair):
    first = call("zzz", a="x")
    for garbled in ("", '"', "z<z"):
        output = pair.tool.write([first, NEXT]).replace("zzz", garbled)
        name, arguments, _ = read_any_way(pair, output, TOOLS).calls[-1]
        assert (name, json.loads(arguments)) == (NEXT.name, json.loads(NEXT.arguments)), output


@each_tool(lambda tool: "m3" not in tool.name)
def test_calls_that_a_value_quotes_stay_in_it_even_if_the_output_is_cut(pair):
    sent = call("f", text=pair.tool.write([call("next", days=1)] * 2) + " and so on")
    output, tools = pair.tool.write([sent]), tools_for(sent, NEXT)
    assert read_any_way(pair, output, tools).values == values(sent)
    reading = read_any_way(pair, output.partition(" so on")[0], tools, cut=True)
    assert [(end.call.name, end.ending) for end in reading.ends] == [("f", "cut")]
