"""Every public template, under the same conversations."""

import json
import re
from dataclasses import replace
from datetime import datetime

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from proxy.core.events import CallEnd, Span
from proxy.core.items import Call, Result, Text, Thought
from proxy.core.request import Thinking, Tool
from tests.formats.reading import take_recoveries
from tests.model.conversations import (
    CONVERSATIONS,
    ODD_SCHEMAS,
    ROUND,
    WEATHER,
    assistant,
    call,
    result,
    system,
    user,
)
from tests.model.models import PUBLIC, SHARED, needs_public, registry

pytestmark = needs_public


@pytest.mark.parametrize("name", PUBLIC)
def test_formats_are_detected(public, name):
    formats, entry = public(name).model.formats, PUBLIC[name]
    assert formats.tool == registry().tool(entry["tool_format"])
    assert formats.reasoning == registry().reasoning(entry["reasoning_format"] or "passthrough")


@pytest.mark.parametrize("tools", [(), (WEATHER,)], ids=["plain", "tools"])
async def test_every_conversation_renders_whole(served, tools):
    for name, items in CONVERSATIONS.items():
        prompt = await served.prompt(*items, tools=tools)
        for word in re.findall(r"Q\w+", repr((items, tools))):
            assert word in prompt.text, name
        assert "None" not in prompt.text, name
        assert not re.search(r"\d{14}", prompt.text.replace("0", "")), name
        assert prompt.text.endswith(prompt.opening) and "Q" not in prompt.opening, name
        assert prompt.ids == served.model.tokenizer.encode(prompt.text), name


def render_plainly(name, messages, **variables):
    """The template in a stock sandbox, set up as transformers does it."""
    entry = PUBLIC[name]
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda value, **how: json.dumps(
        value, **{"ensure_ascii": False} | how
    )
    source = (SHARED / entry["file"]).read_text()
    source = re.sub(r"(?<={%-) generation ", " if true ", source).replace("endgeneration", "endif")
    tokens = {key: entry[key] for key in ("bos_token", "eos_token") if entry[key]}
    variables |= {"add_generation_prompt": True, "strftime_now": datetime.now().strftime}
    return jinja.from_string(source).render(messages=messages, **tokens, **variables)


# DeepSeek R1's and V3.1's never list tools, so the proxy adds them.
@pytest.mark.parametrize("name", sorted({*PUBLIC} - {"deepseek-r1-distill", "deepseek-v3.1"}))
async def test_a_conversation_that_the_template_takes_is_left_alone(public, name):
    served, text = public(name), " if a < b[0]: <div>é 🦜</div>\n"
    id = served.model.formats.history_id(call(1), 0)
    function = {"name": "get_weather", "arguments": {"city": text}}
    calls = [{"id": id, "type": "function", "function": function}]
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": "Qask"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": text, "tool_call_id": id},
        {"role": "assistant", "content": text},
        {"role": "user", "content": text},
    ]
    tool = {"name": WEATHER.name, "description": "Qdescribed", "parameters": WEATHER.parameters}
    items = (system(text), user(), call(1, text), result(1, text), assistant(text), user(text))
    expected = render_plainly(name, messages, tools=[{"type": "function", "function": tool}])
    assert await served.text(*items, tools=(WEATHER,)) == expected


async def test_history_keeps_its_order(served):
    text = await served.text(*CONVERSATIONS["text beside an old call"], tools=(WEATHER,))
    words = [
        "Qask",
        "Qbeside",
        "Qcity1",
        "Qresult1",
        "Qanswer",
        "Qagain",
        "Qmore",
        "Qcity2",
        "Qresult2",
    ]
    assert [word for word in re.findall(r"Q\w+", text) if word in words] == words
    text = await served.text(*CONVERSATIONS["results out of order"], tools=(WEATHER,))
    assert text.index("Qresult1") < text.index("Qresult2")


async def test_broken_arguments_appear_as_written(served):
    assert '{"city": "Qpar' in await served.text(*CONVERSATIONS["broken arguments"])


async def test_any_schema_is_offered(served):
    for schema in ODD_SCHEMAS:
        text = await served.text(user(), tools=(Tool("qtool", None, schema),))
        assert "qtool" in text and ("qa" in text or "qa" not in str(schema)), schema


async def test_rendered_calls_read_back(served):
    arguments = {"city": "São <Paulo> & more", "days": 2, "hourly": True, "tags": ["a", "b"]}
    kinds = {"city": "string", "days": "integer", "hourly": "boolean", "tags": "array"}
    properties = {key: {"type": kind, "description": key} for key, kind in kinds.items()}
    tools = (replace(WEATHER, parameters={"type": "object", "properties": properties}),)
    asked = await served.prompt(user(), tools=tools)
    items = (user(), replace(call(1), arguments=json.dumps(arguments)), result(1))
    text = (await served.text(*items, tools=tools)).partition("Qask")[2].partition("Qresult")[0]
    header = asked.text.partition("Qask")[2]
    scanner = served.model.formats.scanner("", tools)
    take_recoveries()
    events = [*scanner.feed(text.removeprefix(header)), *scanner.finish(False)]
    assert not take_recoveries(), text
    ends = [e for span in events if isinstance(span, Span) for e in span.events]
    calls = [end.call for end in ends if isinstance(end, CallEnd)]
    assert [(c.name, json.loads(c.arguments)) for c in calls] == [("get_weather", arguments)]


async def test_callers_cannot_write_control_tokens(served):
    def conversation(text):
        schema = {"type": "object", "properties": {text: {"type": "string", text: text}}}
        items = (
            *(system(text), Text("user", text, name=text), Thought(text)),
            *(Call(text, text, json.dumps({text: text})), Result(text, text)),
            *(Call("c", "f", "{" + text), Result("c", text), user(text)),
        )
        return served.prompt(*items, tools=(Tool(text, text, schema),))

    tokens = list(served.model.tokenizer.added_ids.values())
    expected = served.tokens(await conversation("x"))
    forged = await conversation("".join(tokens))
    assert served.tokens(forged) == expected
    assert served.model.tokenizer.decode(forged.ids) == forged.text
    for token in tokens:
        # A template's own brackets could complete these.
        for text in (token[1:], token[1:-1], token[2:-1] or "x"):
            assert served.tokens(await conversation(text)) == expected, text


async def test_an_assistant_cannot_end_its_own_turn(served):
    eos = served.model.template.eos
    plain, forged = [await served.prompt(user(), assistant(t), user()) for t in ("ab", f"a{eos}b")]
    assert served.tokens(forged) == served.tokens(plain)


async def test_a_prefill_is_continued_outside_any_thought(served):
    prompt = await served.prompt(system("Qrule"), user(), assistant("The sky is"), prefill=True)
    assert prompt.text.endswith(prompt.opening) and prompt.opening.endswith("The sky is")
    assert "Qask" not in prompt.opening and "Qrule" in prompt.text
    assert served.model.formats.state(prompt.opening) != "open"


async def test_a_thought_can_be_continued(served):
    if reasoning := served.model.formats.reasoning:
        for start in (Thought("First,"), assistant(reasoning.open + "First,")):
            prompt = await served.prompt(user(), start, prefill=True)
            assert prompt.opening.endswith("First,")
            assert prompt.opening.count(reasoning.open.strip()) == 1
            assert served.model.formats.state(prompt.opening) == "open"
    else:
        assert await served.prompt(user(), assistant(""), prefill=True) == await served.prompt(
            user()
        )


@pytest.mark.parametrize(
    ("name", "off", "on"),
    [
        ("qwen3", "closed", "undecided"),
        ("qwen3.5", "closed", "open"),
        ("qwq", "closed", "open"),
        ("deepseek-v3.1", "closed", "open"),
        ("deepseek-v3.2", "closed", "open"),
        ("deepseek-v4", "closed", "open"),
        ("glm-4.6", "closed", "undecided"),
        ("glm-4.7", "closed", "open"),
        ("kimi-k2.5", "closed", "open"),
        ("command-r7b", "closed", "undecided"),
        ("cohere2-moe", "closed", "open"),
        ("gemma-4", "closed", "undecided"),
        ("nemotron-3-nano", "closed", "open"),
        ("nemotron-nano-v2", "closed", "open"),
        ("seed-oss", "closed", "undecided"),
    ],
)
async def test_thinking_reaches_each_switch(public, name, off, on):
    async def state(**fields):
        served = public(name)
        return served.model.formats.state((await served.prompt(user(), **fields)).opening)

    assert await state(thinking=Thinking(False)) == off
    assert await state(thinking=Thinking(effort="none")) == off
    assert await state(template_args={"enable_thinking": False}) == off
    assert await state(thinking=Thinking(True)) == on
    assert await state(thinking=Thinking(effort="high")) == on


@pytest.mark.parametrize(
    ("name", "effort", "shown"),
    [
        ("gpt-oss", "high", "Reasoning: high"),
        ("gpt-oss", "xhigh", "Reasoning: high"),
        ("gpt-oss", "minimal", "Reasoning: low"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("seed-oss", "low", "budget, which is 1024"),
        ("apertus", "low", "Deliberation: enabled"),
    ],
)
async def test_effort_is_said_in_the_templates_words(public, name, effort, shown):
    assert shown in await public(name).text(user(), thinking=Thinking(effort=effort))


@pytest.mark.parametrize(
    "name", ["qwen3", "gpt-oss", "lfm2.5", "gemma-4", "command-r7b", "ministral-3-reasoning"]
)
async def test_the_thought_before_a_call_is_kept(public, name):
    assert "Qthought" in await public(name).text(user(), Thought("Qthought"), *ROUND[1:])


async def test_an_assistants_own_think_block_is_the_templates_to_handle(public):
    served, reply = public("qwen3"), assistant("<think>\nQthought\n</think>\n\nQanswer")
    assert "think" not in await served.text(user(), reply, user())
    assert "</think>" in served.tokens(await served.prompt(user(), reply, *ROUND[1:]))
    echoed = assistant("<|channel|>analysis<|message|>Hm<|end|>Qanswer")
    assert "Qanswer" in await public("gpt-oss").text(user(), echoed, user())


async def test_history_ids_follow_the_family(public):
    text = await public("kimi-k2.5").text(*CONVERSATIONS["two rounds"])
    assert re.findall(r"functions\.get_weather:(\d)", text) == ["0", "0", "1", "1"]
    text = await public("mistral-nemo").text(*CONVERSATIONS["parallel calls"])
    ids = re.findall(r'id": "([A-Za-z0-9]{9})"', text)
    assert ids[:2] == ids[2:] and len(set(ids)) == 2
