"""Formats made from a chat template: what the template writes is read back, and may be forced."""

import json
from copy import copy

import pytest

from proxy.config.models import ModelSettings
from proxy.core.items import Call, Result, Text, Thought
from proxy.model import load_model
from proxy.model.template.jinja import Jinja
from tests.formats.reading import call, read_any_way, tools_for, values
from tests.grammar.test_formats import oracle
from tests.model.models import (
    PUBLIC,
    SHARED,
    Served,
    needs_public,
    registry,
    write_model,
    write_public,
)

ASK = Text("user", "When?")
CALLS = (
    call("get_tide", port="Cork", days=2),
    Call("f5G6h7I8j", "get_wind", json.dumps({"ports": ["Ayr"]})),
)
TOOLS = tuple(tools_for(*CALLS))


def template(each, around="%s", thought="<|muse|>%s<|/muse|>", answer="%s"):
    """A family that nobody has described. `each` writes the call `c`, whose function is `f`."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + each + "{% endfor %}"
    return (
        "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.role }}:"
        "{% if m.reasoning_content %}" + thought % "{{ m.reasoning_content }}" + "{% endif %}"
        "{% if m.tool_calls %}"
        + around % calls
        + "{% else %}"
        + answer % "{{ m.content }}"
        + "{% endif %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    )


ARGUMENTS = "{{ f.arguments | tojson }}"
COMMA = "{{ '' if loop.last else ', ' }}"
EACH = "{% for k, v in f.arguments.items() %}"
VALUE = "{{ v if v is string else v | tojson }}"
INVENTED = {
    "named": template("<|run|>{{ f.name }}<|with|>" + ARGUMENTS + "<|/run|>"),
    "numbered": template("<job n={{ loop.index }} to={{ f.name }}>" + ARGUMENTS + "</job>"),
    "ids": template(
        "<|id|>{{ c.id }}<|to|>{{ f.name }}<|with|>" + ARGUMENTS, "<|jobs|>%s<|/jobs|>"
    ),
    "list": template(
        '{"tool": "{{ f.name }}", "input": ' + ARGUMENTS + " }" + COMMA,
        "<|jobs|>[%s]<|/jobs|>",
        answer="<|say|>%s<|/say|>",
    ),
    "tags": template(
        "<job to='{{ f.name }}'>" + EACH + "<in key='{{ k }}'>" + VALUE + "</in>{% endfor %}</job>",
        thought="Let me think: %s\n[ANSWER]\n",
    ),
}


async def turns(served):
    """Two turns as the template writes them: a thought with calls, and a thought with text."""
    prompt = await served.prompt(ASK, tools=TOOLS)
    results = (Result(each.id, "Qresult") for each in CALLS)
    for turn in ([*CALLS, *results], [Text("assistant", "At noon.")]):
        whole = await served.text(ASK, Thought("Hm."), *turn, tools=TOOLS)
        yield whole.partition("When?" + prompt.text.partition("When?")[2])[2], prompt.opening


@pytest.mark.parametrize("name", INVENTED)
async def test_a_new_family_is_read_from_its_template(tmp_path, name):
    served = Served(write_model(tmp_path, INVENTED[name]))
    formats = served.model.formats
    assert formats.tool.name == formats.reasoning.name == "derived"
    outputs = [(x.partition("<|im_end|>")[0], opening) async for x, opening in turns(served)]
    called, answered = (read_any_way(formats, x, TOOLS, opening) for x, opening in outputs)
    assert (called.thought, called.text, called.values) == ("Hm.", "", values(*CALLS))
    assert (answered.thought, answered.text, called.recoveries) == ("Hm.", "At noon.", {})


def test_a_format_that_would_misread_the_template_is_not_used(tmp_path):
    each = "<job to={{ f.name }}>" + EACH + "<in {{ k }}>{{ v | string | upper }}</in>{% endfor %}"
    model = Served(write_model(tmp_path, template(each))).model
    assert model.formats.tool is None and "set `tool_format`" in model.tool_reason


@needs_public
@pytest.mark.parametrize("name", ["qwen3", "deepseek-v4", "lfm2.5", "gemma-4"])
def test_a_known_family_would_be_derived_too(tmp_path, name):
    blind, folder = copy(registry()), str(write_public(tmp_path, name))
    blind.tools = blind.reasonings = ()
    derived = load_model(ModelSettings(name="m", workers=["grpc://127.0.0.1:1"]), folder, blind)
    known = registry().tool(PUBLIC[name]["tool_format"])
    reading = read_any_way(derived.formats, known.write(CALLS), TOOLS)
    assert (reading.values, reading.text, reading.recoveries) == (values(*CALLS), "", {})


def unread(folder, name):
    source = (SHARED / "unread" / f"{name}.jinja").read_text("utf-8")
    return Served(write_model(folder, source, bos_token="<s>"))


BOOK = '{"port": "Cork", "days": 2}'
SOLAR = f"<|tool_call:begin|>a1b2c3d4e<|tool_call:name|>get_tide<|tool_call:args|>{BOOK}"
SOLAR_THOUGHT = "<|think|>Hm.<|end|><|begin|>assistant"
APRIEL_THOUGHT = "Hm.\n[BEGIN FINAL RESPONSE]\n"


@needs_public
@pytest.mark.parametrize(
    ("name", "thought", "answer", "calling"),
    [
        ("MiniMax-M3", "", "</mm:think>At noon.", "</mm:think>{}"),
        (
            "Apriel-1.6-15b-Thinker-fixed",
            "Hm.",
            APRIEL_THOUGHT + "At noon.",
            APRIEL_THOUGHT + "{}",
        ),
        (
            "upstage-Solar-Open-100B",
            "Hm.",
            SOLAR_THOUGHT + "<|content|>At noon.<|end|>",
            f"{SOLAR_THOUGHT}<|tool_calls|>{SOLAR}<|tool_call:end|><|calls|>",
        ),
        (
            "meetkai-functionary-medium-v3.1",
            "",
            "At noon.",
            f"<function=get_tide>{BOOK}</function>",
        ),
    ],
    ids=["minimax", "apriel", "solar", "functionary"],
)
async def test_a_public_template_without_a_family(tmp_path, name, thought, answer, calling):
    served = unread(tmp_path, name)
    formats, opening = served.model.formats, (await served.prompt(ASK, tools=TOOLS)).opening
    reading = read_any_way(formats, answer, TOOLS, opening)
    assert (reading.thought, reading.text) == (thought, "At noon.")
    output = calling.replace("{}", formats.tool.write(CALLS[:1]))
    reading = read_any_way(formats, output, TOOLS, opening)
    assert (reading.thought, reading.text, reading.values) == (thought, "", values(CALLS[0]))
    assert (await oracle(formats, opening, mode="required", tools=TOOLS)).accepts(output)


@needs_public
async def test_a_template_may_keep_a_list(tmp_path):
    served = unread(tmp_path, "Kimi-K2-Thinking")
    text = await served.text(ASK, *CALLS, *(Result(x.id, "ok") for x in CALLS), tools=TOOLS)
    for id in ("functions.get_tide:0", "functions.get_wind:1"):
        assert f"<|tool_call_begin|>{id}<" in text and f"## Return of {id}\n" in text


def test_a_template_that_changes_its_input_changes_a_copy():
    jinja, tools = Jinja("{{ tools.pop() }}{{ messages.pop().role }}", {}), ["a"]
    messages = [{"role": "user"}]
    assert [jinja.render(messages, {"tools": tools}) for _ in range(2)] == ["auser"] * 2
