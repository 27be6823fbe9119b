"""Each kind of fault in outputs.jsonl, across every format."""

import json

import pytest

from proxy.core.events import CallDelta, Span
from proxy.core.items import Call, Turn
from proxy.core.request import Tool
from proxy.formats import ElementSyntax, JsonSyntax, ParameterSyntax
from proxy.formats.pattern import literals
from tests.formats.reading import (
    call,
    each_reasoning,
    each_tool,
    read,
    read_any_way,
    tools_for,
    values,
)

TIDE, WIND, BELL = call("get_tide", port="Cork", days=2), call("wind", port="Ayr"), call("bell")
TOOLS = tools_for(TIDE, WIND, BELL)


def round_trip(pair, *calls, tools=None):
    reading = read_any_way(pair, pair.tool.write(calls), tools or tools_for(*calls))
    assert (reading.values, reading.text) == (values(*calls), "")
    return reading


def said(pair, text):
    """Text as a block of its own, to come before calls."""
    return pair.write(Turn(text=text)) + (pair.wrapper.between if pair.wrapper else "")


def needs_schema(tool):
    return isinstance(tool.syntax, ParameterSyntax | ElementSyntax)


@each_tool()
def test_thought_text_and_several_calls(pair):
    turn = Turn("Is 2 <3? </th", "Depth < 3 m, [so] {look}. <", (TIDE, BELL, WIND, WIND))
    reading = read_any_way(pair, pair.write(turn), TOOLS)
    assert (reading.thought, reading.text) == (turn.thought, turn.text)
    assert reading.values == values(*turn.calls)
    assert len({end.call.id for end in reading.ends}) == 4
    assert "".join(end.source for end in reading.ends) == pair.tool.write(turn.calls)


@each_tool()
def test_text_around_calls(pair):
    between = pair.wrapper.between if pair.wrapper else ""
    first, second = (pair.tool.write([each]) + between for each in (TIDE, WIND))
    output = said(pair, "先查。") + first + said(pair, "Then, ") + second + said(pair, "done.")
    reading = read_any_way(pair, output, TOOLS)
    assert (reading.text, reading.values) == ("先查。Then, done.", values(TIDE, WIND))


@each_tool()
def test_whitespace_between_markup_is_no_content(pair):
    parts = [pair.write(Turn("Hm.")), pair.tool.write([TIDE]), pair.tool.write([WIND])]
    reading = read_any_way(pair, "\n" + "\n\n".join(parts) + "\n", TOOLS)
    assert (reading.thought, reading.text, reading.values) == ("Hm.", "", values(TIDE, WIND))


@each_tool(lambda tool: not tool.wrapper)
def test_line_breaks_before_a_call_are_its_markup(pair):
    written = pair.tool.write([TIDE])
    for gap in ("\n", "\n\n"):
        reading = read_any_way(pair, "Look.\n\nNow. " + gap + written, TOOLS)
        assert (reading.text, reading.values) == ("Look.\n\nNow. ", values(TIDE))
        assert reading.ends[0].source == gap + written
    for text in ("Look.\n", "Look.\n\n" + written[0] + " no.", "Look." + "\n" * 30):
        assert read_any_way(pair, text, TOOLS).text == text


@each_tool(lambda tool: not tool.wrapper)
def test_only_line_breaks_wait_for_a_call(pair):
    for tools, sent in (
        (TOOLS, ["So ", "it is.", "\n  ", "x"]),
        ((), ["So ", "it is.\n", "  ", "x"]),
    ):
        scanner = pair.scanner("", tools)
        scanner.feed("Well, ")
        deltas = [scanner.feed(text) for text in ("So ", "it is.\n", "  ", "x")]
        assert ["".join(x.text for x in each) for each in deltas] == sent


@each_tool()
def test_markers_in_an_argument_are_data(pair):
    for marker in sorted(pair.markers):
        round_trip(pair, call("note", text=f"a {marker} b", more=f"ends with {marker}"))


@each_tool(lambda tool: "gemma" not in tool.name)  # Gemma's strings cannot hold their own quote.
def test_a_whole_call_in_an_argument_is_data(pair):
    quoted = pair.tool.write([TIDE, WIND])
    round_trip(pair, call("note", text=f"Like this:\n{quoted}\nand so on", days=1), WIND)
    round_trip(pair, call("note", text=quoted, port="Hull"))


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_every_closer_in_an_argument_is_data(pair):
    closers = pair.tool.syntax.close + pair.tool.frame("f")[1] + pair.tool.closing
    round_trip(pair, call("note", text=f"It ends with {closers} and no more."), WIND)


@each_tool()
def test_values_keep_their_types(pair):
    nested = {"a": [1, {"b": "2"}], "empty": {}, "none": [], "item": None}
    round_trip(pair, call("f", n=-12.75, i=3, big=1e30, yes=True, no=False, nil=None, deep=nested))


@each_tool()
def test_strings_are_kept_as_written(pair):
    texts = [
        *("007", "70_415", "2.10", "false", "None", "null", "[8, 9]", '{"a": 1}', '"quoted"', ""),
        *("    x = 0\n", "\n\tx = 1  ", "\n", " ", "<li>a &amp; b</li>", "港 🌊 \u2028 \x00"),
        *('printf "a\\tb\\n" 2>&1', "it's \"so\", {twice}: ')]", "C:\\new\\"),
    ]
    round_trip(pair, call("f", **{f"k{number}": text for number, text in enumerate(texts)}))


@each_tool(needs_schema)
def test_types_come_from_the_resolved_schema(pair):
    properties = {
        "nights": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "boat": {"oneOf": [{"type": "string"}, {"type": "null"}]},
        "gone": {"type": ["string", "null"]},
        "code": {"allOf": [{"$ref": "#/$defs/Code"}]},
        "level": {"enum": ["None", "1", None]},
        "crew": {"$ref": "#/$defs/Crew"},
        "loop": {"$ref": "#/properties/loop"},
    }
    crew = {"type": "object", "additionalProperties": {"$ref": "#/$defs/Code"}}
    schema = {"properties": properties, "$defs": {"Code": {"type": "string"}, "Crew": crew}}
    sent = call(
        "f", nights=3, boat="12", gone=None, code="1", level="None", crew={"a": "4"}, loop=5
    )
    round_trip(pair, sent, tools=[Tool("f", parameters=schema)])


STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def shut(**properties):
    return {"properties": properties, "required": [*properties], "additionalProperties": False}


@each_tool(needs_schema)
def test_a_value_with_two_readings_gets_the_one_that_the_schema_accepts(pair):
    word, count = {"const": "word"}, {"const": "count"}
    tagged = {"oneOf": [shut(v=STRING, kind=word), shut(v=INTEGER, kind=count)]}
    keyed = {"anyOf": [shut(v=STRING, a=STRING), shut(v=INTEGER, b=STRING)]}
    crossed = {"anyOf": [shut(v=STRING, w=INTEGER), shut(v=INTEGER, w=STRING, b=STRING)]}
    listed = {"anyOf": [shut(v={"enum": ["3"]}, a=STRING), shut(v=INTEGER, b=STRING)]}
    rest = {"anyOf": [shut(v=STRING, a=word), {"additionalProperties": INTEGER}]}
    bounded = shut(v={"anyOf": [STRING, INTEGER | {"minimum": 10}]})
    many = dict.fromkeys("abcdefghijkl", "3")
    wide = {
        "oneOf": [
            shut(**dict.fromkeys(many, x), kind=y) for x, y in ((STRING, word), (INTEGER, count))
        ]
    }
    for schema, *valid in (
        (tagged, {"kind": "word", "v": "3"}, {"v": "3", "kind": "word"}, {"v": 3, "kind": "count"}),
        (keyed, {"v": "3", "a": "x"}, {"v": 3, "b": "x"}),
        (crossed, {"v": "3", "w": 4}, {"v": 3, "w": "4", "b": "x"}),
        (listed, {"v": "3", "a": "x"}, {"v": 3, "b": "x"}),
        (rest, {"v": "3", "a": "word"}, {"v": 3}),
        (bounded, {"v": "3"}, {"v": 30}),
        (wide, many | {"kind": "word"}),
        (shut(o=tagged), {"o": {"v": "3", "kind": "word"}}, {"o": {"v": 3, "kind": "count"}}),
    ):
        round_trip(pair, *(call("f", **x) for x in valid), tools=[Tool("f", parameters=schema)])
    round_trip(pair, call("f", v=3, kind="neither"), tools=[Tool("f", parameters=tagged)])


@each_tool(needs_schema)
def test_a_value_that_is_surely_valid_holds_nothing_back(pair):
    optional = {"anyOf": [STRING | {"maxLength": 9}, {"type": "null"}]}
    schema = shut(a=optional, b={"type": ["string", "integer"]}, body=STRING)
    output = pair.tool.write([call("f", a=None, b=3, body="Cork")]).partition("rk")[0]
    spans = pair.scanner("", [Tool("f", parameters=schema)]).feed(output)
    deltas = [x.text for span in spans for x in span.events if isinstance(x, CallDelta)]
    assert "".join(deltas) == '{"a": null, "b": 3, "body": "Co'


@each_tool()
def test_unusual_names(pair):
    names = ("mcp__harbour-office__list", "harbour.tide-table", "3d", "潮汐", "ns:f", "functions")
    for name in names:
        round_trip(pair, call(name, **{"a-b": 1, "名": "x"}), call(name + "2"))


@each_tool()
def test_a_large_argument_flows_as_it_is_written(pair):
    text = "Line <b>one</b> of a file, which goes on".ljust(499, ".").join(["\n"] * 101)
    for schema in ({"type": "string"}, {"type": ["string", "null"]}, {}, {"type": "array"}):
        sent = call("f", body=[text] if schema.get("type") == "array" else text)
        output = pair.tool.write([sent])
        scanner = pair.scanner("", [Tool("f", parameters={"properties": {"body": schema}})])
        for at in range(0, 50_000, 2000):
            spans = [x for x in scanner.feed(output[at : at + 2000]) if isinstance(x, Span)]
            deltas = [x.text for span in spans for x in span.events if isinstance(x, CallDelta)]
            assert len("".join(deltas)) > 1500, (schema, at)


@each_tool()
def test_the_scanner_knows_when_it_is_inside_a_value(pair):
    output = pair.tool.write([call("get_tide", days=2, port="Cork")])
    scanner, at = pair.scanner("", TOOLS), output.index("rk")
    states = []
    for text in (said(pair, "So."), output[:at], output[at:], " Done."):
        scanner.feed(text)
        states.append(scanner.in_arguments)
    assert states == [False, True, False, False]


@each_tool()
def test_output_cut_anywhere_is_never_closed(pair):
    output = pair.tool.write([TIDE])
    ((_, whole, _),) = read(pair, [output], TOOLS).calls
    seen_broken = False
    for length in range(1, len(output)):
        reading = read(pair, [output[:length]], TOOLS, cut=True)
        if not reading.calls:
            header = pair.wrapper and not reading.text  # It could have been the answer's.
            assert header or reading.text == output[:length]
            continue
        ((name, arguments, complete),) = reading.calls
        assert (name, reading.text) == ("get_tide", "")
        assert whole.startswith(arguments), output[:length]
        assert complete == (arguments == whole)
        seen_broken |= not complete
    assert seen_broken


@each_tool(lambda tool: tool.closing or tool.block[1] or tool.tail)
def test_closers_missing_at_the_end_of_the_turn(pair):
    output, tool = pair.tool.write([TIDE]), pair.tool
    for closer in (tool.section[1], "]" * tool.listed, tool.block[1], tool.tail):
        output = output.removesuffix(closer)
        reading = read_any_way(pair, output, TOOLS)
        assert (reading.values, reading.text) == (values(TIDE), "")


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_a_value_whose_closing_tag_is_missing(pair):
    output = pair.tool.write([TIDE, WIND]).replace(pair.tool.syntax.close, "")
    reading = read_any_way(pair, output, TOOLS)
    assert (reading.values, reading.text) == (values(TIDE, WIND), "")


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_a_closing_tag_that_is_missing_before_text(pair):
    wind = pair.tool.write([WIND]).replace(pair.tool.syntax.close, "")
    reading = read_any_way(pair, wind + " So.", TOOLS)
    assert (reading.values, reading.text) == (values(WIND), "So.")
    assert not read_any_way(pair, wind + " So.", TOOLS, cut=True).calls[0][2]
    round_trip(pair, call("note", text=wind.partition("Ayr")[2] + " ends it.", days=1), WIND)


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_a_value_that_quotes_a_declared_parameter(pair):
    write = pair.tool.syntax.write
    tools = [Tool("f", parameters={"properties": {"text": STRING, "to": STRING, "n": INTEGER}})]
    to, n = (write({key: "§"}).partition("§")[0] for key in ("to", "n"))
    for arguments in (
        {"text": f"See\n{n}in the manual"},
        {"text": f"See\n{to}in the manual", "n": 1, "to": "Cork"},
        {"text": f"See\n{write({'to': 'Ayr'})}and so on"},
        {"text": f"See\n{write({'n': 2})}and so on", "to": "Cork"},
    ):
        round_trip(pair, call("f", **arguments), tools=tools)


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_a_file_about_calls_is_not_cut_short(pair):
    tool, syntax = pair.tool, pair.tool.syntax
    schema = {"properties": {"text": STRING, "to": STRING, "n": INTEGER}, "required": ["to"]}
    to, n = (syntax.write({key: "§"}).partition("§")[0].strip() for key in ("to", "n"))
    end, begun = tool.frame("f")[1] + tool.closing, tool.write([WIND]).partition("Ayr")[0]
    texts = [f"It ends:\n{end}\nand starts:\n{begun}..."]
    if syntax.after == "\n":  # Elsewhere a tag in the middle of a line is where tags go.
        texts += [f'OPEN = "{to}"\nEND = "{end}"\n', f"Use {n}3"]
    for text in texts:
        round_trip(pair, call("f", text=text, to="a"), tools=[Tool("f", parameters=schema), *TOOLS])


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_a_declared_key_keeps_its_quotes(pair):
    round_trip(pair, call("f", **{"'k'": "v"}))


@each_tool(lambda tool: not tool.wrapper and tool.marked)
@pytest.mark.parametrize(("after", "text"), [("", "A.\n\nB."), ("\n", "A.\nB.")])
def test_texts_around_a_call_are_not_fused(pair, after, text):
    assert read_any_way(pair, f"A.\n\n{pair.tool.write([WIND])}{after}B.", TOOLS).text == text


@each_tool(lambda tool: tool.name in ("qwen", "llama", "qwen_xml", "seed_oss"))
def test_text_that_shows_another_familys_call_stays_text(pair):
    texts = ['<function name="get_wind"><parameter name="port">Ayr</parameter></function>']
    if not isinstance(pair.tool.syntax, ParameterSyntax):
        texts.append("<function=get_wind>\n<parameter=port>\nAyr\n</parameter>\n</function>")
    for text in texts:
        reading = read_any_way(pair, f"So:\n```\n{text}\n```", TOOLS)
        assert (reading.calls, reading.text) == ([], f"So:\n```\n{text}\n```")


@each_tool()
def test_lines_that_end_in_a_carriage_return(pair):
    reading = read_any_way(pair, pair.tool.write([TIDE, WIND]).replace("\n", "\r\n"), TOOLS)
    assert (reading.values, reading.text) == (values(TIDE, WIND), "")
    round_trip(pair, call("note", text="\r\na\r\nb\r"))


@each_tool(lambda tool: tool.block[1] and not tool.closing)
def test_a_closer_that_is_written_twice(pair):
    output = "".join(pair.tool.write([each]) + pair.tool.block[1] for each in (TIDE, WIND))
    reading = read_any_way(pair, output, TOOLS)
    assert (reading.values, reading.text) == (values(TIDE, WIND), "")


@each_tool(lambda tool: tool.lead and (tool.section[0] or tool.block[0]))
def test_the_opening_wrapper_is_missing(pair):
    output = pair.tool.write([TIDE]).removeprefix(pair.tool.section[0] + pair.tool.block[0])
    reading = read_any_way(pair, output, TOOLS)
    assert (reading.values, reading.text) == (values(TIDE), "")


@each_tool(lambda tool: tool.envelope and tool.name != "sarashina")
def test_drift_in_the_json_envelope(pair):
    before, after = pair.tool.frame("get_tide")
    before, after = before[: before.index("{")], after[1:]
    name, key = pair.tool.envelope.name, pair.tool.envelope.arguments
    arguments = json.loads(TIDE.arguments)
    bodies = [
        json.dumps({key: arguments, name: "get_tide"}),
        json.dumps({name: "get_tide", key: TIDE.arguments}),
        json.dumps({key: TIDE.arguments, name: "get_tide"}),
        json.dumps({"type": "function", name: "get_tide", "parameters": arguments, "id": "x"}),
        json.dumps({"type": "function", "function": {name: "get_tide", key: arguments}}),
        json.dumps({name: "get_tide", key: arguments}, indent=2),
        json.dumps({name: "get_tide", key: arguments}) + "}",
        json.dumps({name: "get_tide", key: arguments})[:-1],
        json.dumps(
            {
                ("why" if pair.tool.marked else "id"): "So.",
                name: "get_tide",
                key: arguments,
                "sure": True,
            }
        ),
        repr({name: "get_tide", key: arguments}),
    ]
    empty = [json.dumps({name: "bell", **rest}) for rest in ({}, {key: None}, {key: ""})]
    several = [] if pair.tool.head else [f"{bodies[0]}\n{empty[0]}", f"{bodies[1]}, {empty[1]}"]
    for body in (*bodies, *empty, *several):
        output = pair.tool.opening + before + body + after + pair.tool.closing
        reading = read_any_way(pair, output, TOOLS)
        expected = values(*(each for each in (TIDE, BELL) if each.name in body))
        assert (reading.values, reading.text) == (expected, ""), output


@each_tool(lambda tool: tool.syntax == JsonSyntax() and tool.marked)
def test_broken_json_is_passed_on_as_written_and_spares_the_next_call(pair):
    broken = Call("a1B2c3D4e", "get_tide", '{"port": Cork,, "days": 2}')
    reading = read_any_way(pair, pair.tool.write([broken, WIND]), TOOLS)
    assert reading.calls == [("get_tide", broken.arguments, False), ("wind", WIND.arguments, True)]


@each_tool()
def test_a_call_in_a_thought_that_never_closes_is_a_call(pair):
    note = call("note", text=f"then {pair.reasoning.close} comes")
    between = pair.wrapper.between if pair.tool.name == "inkling" else ""
    output = "Look it up." + between + pair.tool.write([note, WIND])
    for cut in (False, True):
        reading = read_any_way(pair, output, tools_for(note, WIND), pair.reasoning.open, cut)
        assert reading.values[0] == values(note)[0]
        assert (reading.thought, reading.text, len(reading.calls)) == ("Look it up.", "", 2)


@each_tool(lambda tool: tool.name != "inkling")  # There, a call and a thought share their closer.
def test_a_call_drafted_in_a_thought_is_reasoning(pair):
    draft = pair.tool.write([TIDE])
    for thought in (f"I could send {draft} but no.", f"Or {draft[: draft.index('Cork')]}"):
        reading = read_any_way(pair, pair.write(Turn(thought + ".", "No need.")), TOOLS)
        assert (reading.thought, reading.text, reading.calls) == (thought + ".", "No need.", [])


@each_tool(lambda tool: isinstance(tool.syntax, ParameterSyntax))
def test_a_draft_left_open_does_not_swallow_the_real_call(pair):
    thought = pair.tool.write([TIDE]).partition("Cork")[0] + " or so."
    reading = read_any_way(pair, pair.write(Turn(thought, "", (WIND,))), TOOLS)
    assert (reading.thought, reading.text, reading.values) == (thought, "", values(WIND))


@each_tool()
def test_markers_in_prose_are_prose(pair):
    markers = [x for x in sorted(pair.markers) if x not in pair.reasoning.closers]
    prose = "".join(f"The `{marker}` tag, or {marker} , is not needed. " for marker in markers)
    reading = read_any_way(pair, pair.write(Turn("", prose, (TIDE,))), TOOLS)
    assert (reading.text, reading.values) == (prose, values(TIDE))


@each_tool()
def test_ordinary_json_and_brackets_are_content(pair):
    text = (
        '{"name": "Grey Gull", "masts": 2} [1, 2] [see(page=3)] [wind] {"knots": 14} '
        '{"example": {"name": "bell", "arguments": {}}}\n```json\n{"name": "Petrel"}\n```'
        '{"name": "wind", "description": "The wind", "parameters": {}}'
    )
    reading = read_any_way(pair, text, TOOLS)
    assert (reading.text, reading.calls) == (text, [])


@each_tool()
def test_an_undeclared_tool_is_a_call_only_if_marked(pair):
    output = pair.tool.write([call("other", a=1)])
    reading = read_any_way(pair, output, TOOLS)
    expected = (values(call("other", a=1)), "") if pair.tool.marked else ([], output)
    assert (reading.values, reading.text) == expected


@each_tool(lambda tool: tool.name != "inkling")
def test_without_tools_a_call_is_content(pair):
    output = pair.tool.write([TIDE])
    reading = read_any_way(pair, output)
    assert (reading.text, reading.calls) == (output, [])


@each_tool()
def test_the_json_fallback_is_read_whatever_the_format(pair):
    objects = [{"name": x.name, "arguments": json.loads(x.arguments)} for x in (TIDE, BELL)]
    output = pair.write(Turn("Hm.")) + json.dumps(objects)
    reading = read_any_way(pair, output, TOOLS, tool_format="json")
    assert (reading.thought, reading.text, reading.values) == ("Hm.", "", values(TIDE, BELL))


@each_reasoning
def test_the_prompt_decides_where_the_reply_starts(pair):
    opener, closer, answer = pair.reasoning.open, pair.reasoning.close, said(pair, "Yes.")
    states = [pair.state("assistant\n" + x) for x in ("", opener + "\n", opener + closer + "\n")]
    assert states == ["undecided", "open", "closed"]
    for opening, output, thought in (
        ("", answer, ""),
        ("", f"\n{opener}\nHm.\n{closer}\n\n{answer}", "Hm."),
        ("", f"{opener}\n\n{closer}\n\n{answer}", ""),
        (opener, f"Hm.{closer}{answer}", "Hm."),
        (opener, f"{opener}Hm.{closer}{answer}", "Hm."),
        (opener + "Well,", f" hm.{closer}{answer}", " hm."),
        (opener + closer, "\n\n" + answer, ""),
    ):
        reading = read_any_way(pair, output, opening=opening)
        assert (reading.thought, reading.text) == (thought, "Yes.")


@each_reasoning
def test_think_tags_in_the_answer_are_content(pair):
    text = f"Search for `{pair.reasoning.close}` or {pair.reasoning.open} in the log."
    for thought in ("", "Tags."):
        reading = read_any_way(pair, pair.write(Turn(thought, text)))
        assert (reading.thought, reading.text) == (thought, text)


@each_reasoning
def test_a_closer_between_backticks_ends_the_thought_only_if_no_other_does(pair):
    closer = pair.reasoning.close
    reading = read_any_way(pair, pair.write(Turn(f"The `{closer}` tag.", "Yes.")))
    assert (reading.thought, reading.text) == (f"The `{closer}` tag.", "Yes.")
    reading = read_any_way(pair, f"Use `a`{closer}`a` it is.", opening=pair.reasoning.open)
    assert (reading.thought, reading.text) == ("Use `a`", "`a` it is.")


@each_reasoning
def test_a_thought_cut_inside_its_closer_loses_nothing(pair):
    output = "If draught " + literals(pair.reasoning.close)[0][:-1]
    scanner = pair.scanner(pair.reasoning.open, ())
    scanner.feed(output)
    assert scanner.thinking
    assert read_any_way(pair, output, opening=pair.reasoning.open, cut=True).thought == output
