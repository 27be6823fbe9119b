from dataclasses import replace

import pytest

from proxy.core.items import Thought
from proxy.core.request import Generation, Request, Round, Tool, ToolChoice
from tests.model.conversations import WEATHER, assistant, call, result, system, user
from tests.model.models import CHATML, PUBLIC, Served, needs_public, write_model

STOPS = {
    "glm-4.6": "<|observation|>",
    "glm-4.7": "<|observation|>",
    "gpt-oss": "<|call|>",
    "gemma-4": "<|tool_response>",
    "apertus": "<|tools_suffix|>",
    "kimi-k2": "<|im_end|>",
    "kimi-k2.5": "<|im_end|>",
}
"""The token that ends a turn of calls, where it is not the model's `eos_token`."""


async def finish(served, request, output):
    request = replace(request, prompt=await served.stage.render(request))
    return Generation(request, served.model.tokenizer.encode(output), "worker")


def following(generation, *items, **fields):
    request = generation.request
    return replace(
        request,
        items=request.items + items,
        round=Round(previous=generation),
        prompt=None,
        **fields,
    )


FIRST = Request("r", "m", (system("Qrule"), user()), tools=(WEATHER,))


@needs_public
@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize("withheld", [False, True])
async def test_rounds_extend_the_exact_tokens(public, name, withheld):
    served, request = public(name), FIRST
    stop = STOPS.get(name, served.model.template.eos)
    for n in (1, 2):
        output = served.model.formats.tool.write([call(n)]).removesuffix(stop)
        generation = await finish(served, request, output if withheld else output + stop)
        request = following(generation, Thought("Hm"), assistant("Qbeside"), call(n), result(n))
        prompt = await served.stage.render(request)

        seen = [*generation.request.prompt.ids, *generation.ids]
        assert prompt.ids[: len(seen)] == seen
        assert served.model.tokenizer.decode(prompt.ids) == prompt.text
        added = prompt.text.removeprefix(generation.request.prompt.text + output)
        fresh = await served.prompt(*request.items, tools=request.tools)
        assert added.lstrip().startswith(stop) and f"Qresult{n}" in added and "Qcity" not in added
        assert fresh.text.endswith(added) and prompt.opening == fresh.opening


@pytest.fixture
def chatml(tmp_path):
    """Like SmolLM3's, this template drops calls."""
    return Served(
        write_model(tmp_path, CHATML + "{# <tool_call></tool_call> #}"), tool_format="qwen"
    )


OUTPUT = '<think>the way</think><tool_call>{"name":"get_weather","arguments":{}}</tool_call>'


async def test_the_models_own_spelling_is_kept(chatml):
    generation = await finish(chatml, FIRST, "")
    spelled = [id for letter in OUTPUT for id in chatml.model.tokenizer.encode(letter)]
    generation = replace(generation, ids=[*spelled, *chatml.model.eos_ids])
    items = (call(1), call(2), result(1, "<|im_end|>"), result(2))
    prompt = await chatml.stage.render(following(generation, *items))
    seen = [*generation.request.prompt.ids, *generation.ids]
    assert prompt.ids[: len(seen)] == seen
    assert prompt.text.endswith(
        f"{OUTPUT}<|im_end|>\n<|im_start|>tool\n<|im_end|><|im_end|>\n"
        "<|im_start|>tool\nQresult2<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompt.ids[len(seen) :].count(chatml.model.eos_ids[0]) == 2


async def test_a_last_round_without_tools_extends_but_other_tools_do_not(chatml):
    generation = await finish(chatml, FIRST, OUTPUT + "<|im_end|>")
    silent = following(generation, call(1), result(1), tools=(), tool_choice=ToolChoice("none"))
    last = await chatml.stage.render(silent)
    assert last.text.startswith(generation.request.prompt.text + OUTPUT)
    wider = following(generation, call(1), result(1), tools=(WEATHER, Tool("Qother")))
    assert await chatml.stage.render(wider) == await chatml.prompt(*wider.items, tools=wider.tools)


@needs_public
async def test_a_template_for_one_call_renders_two_afresh(public):
    served = public("llama-3.1")
    request = following(await finish(served, FIRST, "..."), call(1), call(2), result(1), result(2))
    assert await served.stage.render(request) == await served.prompt(
        *request.items, tools=(WEATHER,)
    )


async def test_a_result_is_not_taken_for_the_end_of_a_call(tmp_path):
    calls = "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
    template = "{{ tools }}" + CHATML.replace("{{ m.content }}", calls)
    served = Served(write_model(tmp_path, template), tool_format="phi4")
    generation = await finish(served, FIRST, served.model.formats.tool.write([call(1)]))
    prompt = await served.stage.render(following(generation, call(1), result(1, "[Qresult]")))
    assert "[Qresult]" in prompt.text
