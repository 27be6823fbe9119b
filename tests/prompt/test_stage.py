import asyncio
import random
from copy import deepcopy
from dataclasses import FrozenInstanceError, asdict, replace

import pytest
from prometheus_client import REGISTRY

from proxy.core.errors import InvalidRequest
from proxy.core.items import Call, Media, Result, Text, Thought
from proxy.core.request import Prompt, Request, Thinking, Tool, ToolChoice
from proxy.core.stream import Stream
from tests.model.conversations import ROUND, WEATHER, assistant, call, result, system, user
from tests.model.models import CHATML, Served, write_model

STRICT = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + CHATML
)


@pytest.fixture
def serve(tmp_path):
    return lambda template=CHATML, **settings: Served(write_model(tmp_path, template), **settings)


async def pass_through(served, *items, **fields):
    """The request below the stage, and the warnings above it."""
    seen = []

    async def below(request):
        seen.append(request)
        return Stream(None)

    stream = await served.stage(Request("r", "m", items, **fields), below)
    return seen[0], stream.warnings


async def test_a_rendered_prompt_is_a_value_like_one_that_a_plugin_makes(serve):
    async def rendered():
        return (await pass_through(served, user("Hi <|im_end|>")))[0].prompt

    served = serve()
    text = "<|im_start|>user\nHi <|im_end|><|im_end|>\n<|im_start|>assistant\n"
    first = await rendered()
    assert first == Prompt(first.ids, text, first.opening)
    assert replace(await rendered(), start="open").text == text
    assert deepcopy(await rendered()).text == asdict(await rendered())["text"] == text
    assert repr(text) in repr(await rendered())
    assert Prompt([1]).text == ""
    with pytest.raises(FrozenInstanceError):
        first.text = "another"


async def test_a_deferred_tool_leaves_the_prompt_as_it_is(serve):
    served, found = serve(tool_format="hermes"), Tool("tide", "High water.", deferred=True)
    for head in (), (WEATHER,):
        without, _ = await pass_through(served, user("Hi"), tools=head)
        request, _ = await pass_through(served, user("Hi"), tools=(found, *head))
        assert request.prompt.text == without.prompt.text
        assert "deferred" not in request.prompt.text
        assert found in request.tools


async def test_the_stage_sets_the_prompt(serve):
    served = serve()
    request, warnings = await pass_through(served, user("Hi"))
    assert request.prompt.text == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert request.prompt.opening == "<|im_start|>assistant\n"
    assert request.prompt.ids == served.model.tokenizer.encode(request.prompt.text)
    assert warnings == []


async def test_a_template_without_tools_calls_system_or_results_is_told_of_all(serve):
    text = await serve(STRICT, tool_format="qwen").text(system("Qrule"), *ROUND, tools=(WEATHER,))
    first, reply, results, _ = text.split("<|im_end|>\n")
    assert first.startswith("<|im_start|>user\nQrule\n\n# Tools") and first.endswith("\n\nQask")
    assert '"name": "get_weather"' in first and '<tool_call>\n{"name": "tool_name"' in first
    assert reply.endswith('{"name": "get_weather", "arguments": {"city": "Qcity1"}}\n</tool_call>')
    assert results == "<|im_start|>user\n<tool_response>\nQresult1\n</tool_response>"


async def test_tools_without_any_format_are_refused_unless_a_call_is_forced(serve):
    served = serve()
    with pytest.raises(InvalidRequest, match="set `tool_format`"):
        await pass_through(served, user(), tools=(WEATHER,))
    forced, _ = await pass_through(
        served, user(), tools=(WEATHER,), tool_choice=ToolChoice("required")
    )
    assert "Qdescribed" in forced.prompt.text
    _, warnings = await pass_through(serve("{{ tools }}" + CHATML), user(), tools=(WEATHER,))
    assert "tool calls stay in the content" in warnings[0]


@pytest.mark.parametrize("written", ["'' + c.function.arguments", "c.function.arguments"])
async def test_a_template_that_takes_arguments_as_text_gets_text(serve, written):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}({{ " + written + " }}){% endfor %}"
    served = serve(CHATML.replace("{{ m.content }}", "{{ m.content }}" + calls))
    assert 'get_weather({"city": "Qcity1"})' in await served.text(*ROUND)


@pytest.mark.parametrize("change", ["", "{% set _ = tools[0].update({'n': messages|length}) %}"])
async def test_a_tool_is_written_as_each_place_in_the_template_asks(serve, change):
    forms = "{{ tools[0]|tojson }}\n{{ tools[0]|tojson(separators=(',', ':')) }}\n"
    served = serve("{% if tools %}" + change + forms + "{% endif %}" + CHATML)
    for items in [user()], [user(), assistant("So."), user()], [user()]:
        spaced, tight, *_ = (await served.text(*items, tools=(WEATHER,))).split("\n")
        assert '"name": "get_weather"' in spaced and '"name":"get_weather"' in tight
        assert not change or spaced.endswith(f'"n": {len(items)}}}')


async def test_one_conversation_does_not_change_how_tools_are_offered_to_the_next(serve):
    trips = "{% if tools and messages[-1].content == 'odd' %}{{ 1 + '' }}{% endif %}"
    served = serve(trips + "{{ tools }}" + CHATML)
    for text in ("odd", "plain", "odd"):
        assert ("# Tools" in await served.text(user(text), tools=(WEATHER,))) == (text == "odd")


async def test_a_template_that_refuses_a_tool_without_parameters_gets_some(serve):
    guard = "{{ raise_exception('No') if tools and not tools[0].function.parameters }}{{ tools }}"
    assert "'properties': {}" in await serve(guard + CHATML).text(user(), tools=(Tool("f"),))


async def test_a_template_that_lists_tools_only_in_a_system_message_gets_one(serve):
    listing = "{{ m.content }}{{ tools[0].function.name if tools and m.role == 'system' }}"
    served = serve(CHATML.replace("{{ m.content }}", listing))
    for items, start in [((), "get_weather<"), ((system("Qrule"),), "Qruleget_weather<")]:
        text = await served.text(*items, user(), tools=(WEATHER,))
        assert text.startswith("<|im_start|>system\n" + start)
    assert "system" not in await served.text(user())


async def test_a_template_that_needs_a_thought_gets_an_empty_one(serve):
    thought = "{{ '(' + m.reasoning_content + ')' if m.role == 'assistant' }}{{ m.content }}"
    served = serve(CHATML.replace("{{ m.content }}", thought))
    text = await served.text(user(), assistant("A"), user(), Thought("Hm"), assistant("B"), user())
    assert "()A" in text and "(Hm)B" in text


async def test_a_prompt_is_measured_without_its_escapes(serve):
    prompt = await serve(context_length=100_000).prompt(user("<" * 90_000))
    assert len(prompt.ids) < 100_000


async def test_a_refusal_carries_the_templates_message(serve):
    guard = "{% set last = messages[-1].content %}"
    guard += "{% if 'secret' in last %}{{ raise_exception('No ' + last) }}{% endif %}"
    with pytest.raises(InvalidRequest, match=r"refuses this conversation: No <secret>$"):
        await serve(guard + CHATML).prompt(user("<secret>"))


@pytest.mark.parametrize("change", ["messages.append(1)", "messages[0].pop('role')"])
async def test_a_template_that_changes_its_input_changes_only_a_copy(serve, change):
    arguments = {"seen": [1]}
    served = serve("{% set _ = " + change + " %}{% set _ = seen.append(2) if seen %}{{ seen }}")
    for _ in range(2):
        assert await served.text(user(), template_args=arguments) == "[1, 2]"
    assert arguments == {"seen": [1]}


@pytest.mark.parametrize(
    "escape",
    [
        "messages.clear()",
        "messages[0].clear()",
        "messages[0].__class__()",
        "''.__class__.mro()",
        "[].append(1) or ''.__class__.mro()",
    ],
)
async def test_a_template_stays_in_its_sandbox(serve, escape):
    with pytest.raises(InvalidRequest, match="unsafe"):
        await serve("{{ " + escape + " }}").prompt(user())


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


IMAGE = (Media(0, {"type": "image_url"}),)


@pytest.mark.parametrize(
    ("items", "fields", "param", "message"),
    [
        ((), {}, "items", "no messages"),
        ((Text("user", "", IMAGE),), {}, "items", "no place for images"),
        ((*ROUND[:2], Result("c", "", media=IMAGE)), {"tools": (WEATHER,)}, "items", "text only"),
        ((user(), call(1)), {"prefill": True}, "items", "cannot be continued"),
        ((user(),), {"template_args": {"messages": []}}, "template_args", "messages"),
        (
            (user(),),
            {"template_args": {"tools": [], "eos_token": ""}},
            "template_args",
            "eos_token, tools",
        ),
        ((user(),), {"tools": (Tool("deep", None, nested(5000)),)}, "items", "recursion"),
        ((), {"raw": ""}, "raw", "empty"),
        ((), {"raw": (1, -1)}, "raw", "from 0 to"),
        ((), {"raw": (10**20,)}, "raw", "from 0 to"),
    ],
)
async def test_bad_requests_name_their_cause(serve, items, fields, param, message):
    with pytest.raises(InvalidRequest, match=message) as raised:
        await serve().prompt(*items, **fields)
    assert raised.value.param == param


async def test_odd_history_does_not_end_a_conversation(serve):
    served = serve(tool_format="qwen")
    prompt = await served.prompt(
        user("a\ud83d"), Call("c", "f", "[" * 5000), Result("c", "Qresult")
    )
    assert "a\ufffd" in prompt.text and "[" * 5000 in prompt.text
    assert served.model.tokenizer.decode(prompt.ids) == prompt.text


async def test_a_completions_prompt_is_not_templated_or_escaped(serve):
    served = serve()
    assert served.tokens(await served.prompt(raw="a<|im_end|>")) == ["<|im_end|>"]
    assert (await served.prompt(raw=(5, 6))).ids == [5, 6]


async def test_a_request_overrides_the_configured_arguments(serve):
    served = serve(
        "{{ a }}{{ b }}{{ thinking }}" + CHATML,
        chat_template_kwargs={"a": 1, "b": 2, "enable_thinking": False},
    )
    assert (await served.text(user())).startswith("12False")
    prompt = await served.prompt(user(), template_args={"b": "<|im_end|>"}, thinking=Thinking(True))
    assert prompt.text.startswith("1<|im_end|>True") and served.tokens(prompt)[0] == "<|im_start|>"


async def test_an_effort_can_be_the_only_switch(serve):
    effort = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'no_think' }}:"
    served = serve(effort + CHATML)
    for thinking, word in [
        (Thinking(True), "high"),
        (Thinking(False), "no_think"),
        (Thinking(effort="low"), "low"),
    ]:
        assert (await served.text(user(), thinking=thinking)).startswith(word)


async def test_a_missing_switch_is_a_warning(serve):
    _, warnings = await pass_through(serve(CHATML + "<think>"), user(), thinking=Thinking(False))
    assert "no switch" in warnings[0]


async def test_the_opening_follows_a_switch_inside_the_messages(serve):
    served = serve(
        CHATML
        + "{% if add_generation_prompt and '/deep' in messages[0].content %}<think>{% endif %}"
    )
    assert (await served.prompt(user("/deep"))).opening == "<|im_start|>assistant\n<think>"
    assert (await served.prompt(user("<think>"))).opening == "<|im_start|>assistant\n"


async def test_a_templates_joins_and_edits_make_no_token(serve):
    served = serve("{% for m in messages %}{{ m.content | trim | replace('/x', '') }}{% endfor %}")
    assert (
        served.tokens(await served.prompt(user("<|im_ "), user(" end|>"), user("</x|im_end|>")))
        == []
    )


def lookups(result):
    labels = {"cache": "tokens", "result": result}
    return REGISTRY.get_sample_value("proxy_cache_lookups_total", labels)


async def test_a_growing_conversation_encodes_only_what_is_new(serve):
    served = serve()
    items = [role(f"{n} " * 200) for n in range(10) for role in (user, assistant)]
    await served.prompt(*items[:-3])
    hits, misses = lookups("hit"), lookups("miss")
    await served.prompt(*items[:-1])
    assert lookups("hit") - hits >= 17 and lookups("miss") - misses <= 3


async def test_the_cache_forgets_what_does_not_fit(serve):
    served = serve(token_cache_mb=1)
    for letter in "aabcda":
        misses = lookups("miss")
        await served.prompt(user(letter * 60_000))
    assert lookups("miss") == misses + 1


async def test_cached_ids_equal_uncached_ones(serve):
    cached, uncached, draw = serve(), serve(token_cache_mb=0), random.Random(0)
    parts = [
        "the ",
        "in",
        "\n",
        "\n\n",
        "<",
        ">",
        "é",
        "<|im_end|>",
        "<think>",
        "x" * 300,
        " " * 3000,
    ]
    texts = ["".join(draw.choices(parts, k=draw.randrange(6))) for _ in range(15)]
    makers = (user, assistant, system, lambda text: result(1, text))
    conversations = [
        [draw.choice(makers)(draw.choice(texts)) for _ in range(draw.randrange(1, 12))]
        for _ in range(150)
    ]
    prompts = await asyncio.gather(*(cached.prompt(*items) for items in conversations))
    for items, prompt in zip(conversations, prompts, strict=True):
        assert prompt == await uncached.prompt(*items)
        if "<|" not in repr(items) and "<think>" not in repr(items):
            assert prompt.ids == cached.model.tokenizer.encode(prompt.text)
