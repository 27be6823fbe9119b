"""What single families do."""

import json
import re

import pytest
from prometheus_client import REGISTRY as METRICS

from proxy.core.events import TextDelta
from proxy.core.items import Call
from proxy.core.request import Tool
from tests.formats.reading import call, formats, read, read_any_way, tools_for, values

TIDE = call("get_tide", port="Cork", days=2)
TOOLS = tools_for(TIDE, call("wind", speed=1))
ARGS = TIDE.arguments
OBJECT = f'{{"name": "get_tide", "arguments": {ARGS}}}'
KIMI = "<|tool_calls_section_begin|> <|tool_call_begin|> {} <|tool_call_argument_begin|> {}"


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("qwen", f"<tool_call>{{{OBJECT}}}</tool_call>"),
        ("qwen", f"<tool_call>[{OBJECT},]</tool_call>"),
        ("qwen_xml", f"<tool_call>\n{OBJECT}\n</tool_call>"),
        ("qwen_xml", "<function=get_tide><parameter=port>Cork</parameter><parameter=days> 2 "
         "</parameter></function>"),
        ("qwen", f"<tool_call>\n```json\n{OBJECT}\n```\n</tool_call>"),
        ("qwen_xml", "<tool_call><function=get_tide><parameter=days>2</parameter>"
         "<parameter=port>\nCork\n</tool_call>"),
        ("deepseek", f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_tide\n{ARGS}"),
        ("xlam", f"```json\n[{OBJECT}]\n```"),
        ("mistral", f"[TOOL_CALLS]get_tide[ARGS]{ARGS}"),
        ("mistral", f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "a1B2c3D4e"}}]'),
        ("mistral_v13", f"[TOOL_CALLS]get_tide{ARGS}"),
        ("kimik2", KIMI.format("functions.get_tide:0", ARGS)),
        ("kimik2", KIMI.format("get_tide:0", ARGS)),
        ("kimik2", KIMI.format("3", ARGS)),
        ("harmony", f" to=functions.get_tide<|channel|>commentary json<|message|>{ARGS}"),
        ("harmony", f"<|channel|>commentary to=get_tide<|message|>{ARGS}<|end|>"),
        ("harmony", f"<|channel|>comment? <|channel|>json to=get_tide<|message|>{ARGS}"),
        ("seed_oss", '<seed:tool_call><function name="get_tide"><parameter name="port">Cork'
         "</parameter><parameter name='days'>2</parameter></function></seed:tool_call>"),
        ("glm47_moe", "<tool_call>get_tide<arg_key>port</arg_key><arg_value>Cork</arg_value>"
         "<arg_key>days</arg_key>2</arg_value></tool_call>"),
        ("cohere", f'<|START_ACTION|>{{"tool_name": "get_tide", "parameters": {ARGS}}}'),
        ("sarashina", "[{'name': 'get_tide', 'arguments': {'port': 'Cork', 'days': 2}}]"),
        ("pythonic", "<|python_start|>[ get_tide( port = 'Cork', days = 0x2, ) ]<|python_end|>"),
        ("gemma4", '<|tool_call>call:get_tide{port:Cork,"days": 2}<tool_call|>'),
        ("deepseek32", f'<｜DSML｜invoke name="get_tide">\n{ARGS}\n</｜DSML｜invoke>'),
        ("deepseek_v41", f'<｜DSML｜ tool_calls><｜DSML｜ invoke name="get_tide">{ARGS}'),
        ("minimax_m2", f"<minimax:tool_call><invoke name='get_tide'>{ARGS}</invoke>"),
        ("inkling", f'<|content_invoke_tool_json|>{{"name":"get_tide","args":{ARGS}}}'
         "<|end_message|><|content_model_end_sampling|>"),
        ("k2_horizon", "<ifm|tool_call>get_tide<ifm|arg_key>port</ifm|arg_key><ifm|arg_type>str"
         "</ifm|arg_type><ifm|arg_value>Cork</ifm|arg_value><ifm|arg_key>days</ifm|arg_key>"
         "<ifm|arg_type>int</ifm|arg_type><ifm|arg_value>2</ifm|arg_value></ifm|tool_call>"),
    ],
)  # fmt: skip
def test_other_spellings(name, output):
    reading = read_any_way(formats(name), output, TOOLS)
    assert (reading.values, reading.text) == (values(TIDE), "")


@pytest.mark.parametrize(
    ("literal", "value"),
    [
        (r"'\x41\101\u6e2f\U0001f30a\N{ANCHOR}\d\''", "AA港🌊⚓\\d'"),
        (r"r'\d\n'", r"\d\n"),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        ("'it's'", "it's"),
        ("''", ""),
        ('"a" "b"\n  "c"', "abc"),
        ("(1_000, -.5, 5., 1e3, +2)", [1000, -0.5, 5.0, 1000.0, 2]),
        ("{1: None, 'a': (true,)}", {"1": None, "a": [True]}),
    ],
)
def test_python_literals(literal, value):
    reading = read_any_way(formats("pythonic"), f"[get_tide(port={literal})]", TOOLS)
    assert reading.values == values(call("get_tide", port=value))


@pytest.mark.parametrize("expression", ["city", "1 + 2", "1 2", "open('x')", "007", "nan", ""])
def test_a_python_expression_is_not_taken_for_a_value(expression):
    reading = read_any_way(formats("pythonic"), f"[get_tide(port={expression})]", TOOLS)
    assert [complete for _, _, complete in reading.calls] == [False]


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        ("array", "['a', True]", ["a", True]),
        ("object", '{"a": "\\ud83d\\udea2 \\/ </parameter>"}', {"a": "🚢 / </parameter>"}),
        ("array", '["a" "b"]', '["a" "b"]'),
        ("boolean", "TRUE", True),
        ("integer", "two", "two"),
        ("number", "NaN", "NaN"),
        (["string", "null"], "none", "none"),
        (["string", "integer"], "2.10", "2.10"),
        (None, "{'a': 1}", {"a": 1}),
        (None, "[not a list]", "[not a list]"),
        (None, '"quoted"', '"quoted"'),
    ],
)
def test_raw_text_gets_its_type(kind, text, value):
    tools = [Tool("f", parameters={"properties": {"k": {"type": kind}}})]
    output = f"<tool_call>\n<function=f>\n<parameter=k>\n{text}\n</parameter>\n</function>"
    assert read_any_way(formats("qwen_xml"), output, tools).values == values(call("f", k=value))


def test_a_real_newline_in_a_json_string_is_escaped():
    output = '<tool_call>{"name": "get_tide", "arguments": {"port": "a\nb"}}</tool_call>'
    reading = read_any_way(formats("qwen"), output, TOOLS)
    assert reading.values == values(call("get_tide", port="a\nb"))


def test_arguments_in_a_string_that_is_cut_off():
    start, quoted = '<tool_call>{"name": "get_tide", "arguments": ', json.dumps(ARGS)
    for length in range(len(quoted) - 1):
        reading = read(formats("qwen"), [start, quoted[:length]], TOOLS, cut=True)
        ((_, arguments, complete),) = reading.calls
        assert ARGS.startswith(arguments) and not complete


def test_a_call_that_the_next_one_closes():
    pair = formats("qwen_xml")
    output = pair.tool.write([TIDE, TIDE]).replace("</function>\n</tool_call>", "", 1)
    assert read_any_way(pair, output, TOOLS).values == values(TIDE, TIDE)


@pytest.mark.parametrize("output", ["<|channel|>", "<|channel|>analysis", "<|channel|>final"])
def test_a_harmony_header_that_is_cut_off_is_no_content(output):
    assert read_any_way(formats("harmony", "harmony"), output, TOOLS, cut=True).text == ""


@pytest.mark.parametrize(
    "header",
    ["final", "final?", "final <|constrain|>analysis", "commentary to=assistant<|channel|>final"],
)
def test_a_harmony_answer_flows_from_its_header_on(header):
    scanner = formats("harmony", "harmony").scanner("", TOOLS)
    assert scanner.feed(f'<|channel|>{header}<|message|>{{"analysis')[-1] == TextDelta('{"analysis')


def test_a_gemma_string_that_is_cut_off_after_the_closers_stays_open():
    output = '<|tool_call>call:get_tide{port:<|"|>Cork}<tool_call|>'
    reading = read_any_way(formats("gemma4"), output, TOOLS, cut=True)
    assert reading.calls == [("get_tide", '{"port": "Cork}<tool_call|>', False)]


def test_kimi_k3_escapes_keys():
    pair, sent = formats("kimi_k3"), call("f", **{'a&"b': "&amp;"})
    output = pair.tool.write([sent])
    assert 'key="a&amp;&quot;b"' in output
    assert read_any_way(pair, output, TOOLS).values == values(sent)


def test_kimi_ids_count_over_the_conversation():
    pair = formats("kimik2")
    reading = read(pair, [pair.tool.write([TIDE, TIDE])], TOOLS, calls_before=3)
    assert [end.call.id for end in reading.ends] == [f"functions.get_tide:{n}" for n in (3, 4)]
    assert pair.history_id(Call("call_x", "wind", "{}"), 7) == "functions.wind:7"


def test_mistral_ids_are_nine_letters_or_digits():
    pair = formats("mistral_v13")
    output = f"[TOOL_CALLS]get_tide[CALL_ID]a1B2c3D4e[ARGS]{ARGS}" * 2
    own, repeated = (end.call.id for end in read(pair, [output], TOOLS).ends)
    foreign = [pair.history_id(Call(f"call_{n}", "f", "{}"), 0) for n in (1, 1, 2)]
    assert own == pair.history_id(TIDE, 5) == "a1B2c3D4e" != repeated
    assert foreign[0] == foreign[1] != foreign[2]
    assert all(re.fullmatch("[A-Za-z0-9]{9}", id) for id in (repeated, *foreign))


def test_markup_that_is_no_call_is_content_and_is_counted():
    def count():
        return METRICS.get_sample_value("proxy_parse_failures_total", {"format": "qwen"}) or 0

    before = count()
    output = '<tool_call>\n{"name": "get_tide", "port": "Cork"}\n</tool_call>'
    assert read(formats("qwen"), [output], TOOLS).text == output
    assert count() == before + 1


def test_cohere_wrappers_go_with_the_tool_format_too():
    assert read_any_way(formats("cohere"), "<|START_TEXT|>Yes.<|END_TEXT|>").text == "Yes."
