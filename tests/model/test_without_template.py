"""Models that ship no Jinja template."""

import json
import re

import openai
import pytest

from proxy.core.errors import InvalidRequest
from proxy.core.items import Call, Thought
from proxy.core.request import Thinking
from proxy.testing import write_model
from tests.harness import stack
from tests.model import models
from tests.model.conversations import CONVERSATIONS, WEATHER, assistant, result, system, user
from tests.model.models import CHATML, Served, registry

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOKENS = [
    BOS,
    EOS,
    "<｜User｜>",
    "<｜Assistant｜>",
    "<｜System｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
]
V32, V4, V41 = (f"DeepseekV{release}ForCausalLM" for release in ("32", "4", "41"))


def deepseek(folder, architecture, template=None, tokens=TOKENS, **config):
    models.write_model(folder, template, eos_token=EOS)
    models.write_tokenizer(folder, tokens)
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], **config}))
    return Served(folder)


async def test_a_base_model_serves_completions_and_says_what_chat_needs(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").unlink()
    async with stack(tmp_path, " at six") as proxy:
        reply = await proxy.client.completions.create(model="m", prompt="High water is")
        assert reply.choices[0].text == " at six"
        with pytest.raises(openai.BadRequestError, match="set `chat_template`"):
            await proxy.chat()


@pytest.mark.parametrize(
    ("architecture", "more", "format"),
    [
        ("DeepseekV3ForCausalLM", {}, "deepseek32"),
        (V32, {"template": CHATML}, "passthrough"),
        (V4, {"model_type": "deepseek_v41"}, "deepseek_v41"),
        ("DeepseekV4ForConditionalGeneration", {"template": CHATML}, "deepseek_v4"),
    ],
)
def test_the_configuration_chooses_the_template(tmp_path, architecture, more, format):
    assert deepseek(tmp_path, architecture, **more).model.formats.tool == registry().tool(format)


async def test_a_base_model_that_only_shares_the_architecture_gets_none(tmp_path):
    with pytest.raises(InvalidRequest, match="chat_template"):
        await deepseek(tmp_path, "DeepseekV3ForCausalLM", tokens=[EOS]).text(user())


def calls(block, tag="｜DSML｜"):
    return (
        f'\n\n<{tag}{block}>\n<{tag}invoke name="f">\n'
        f'<{tag}parameter name="a" string="true">é"</{tag}parameter>\n'
        f'<{tag}parameter name="b" string="false">[1, null]</{tag}parameter>\n</{tag}invoke>\n'
        f'<{tag}invoke name="g">\n\n</{tag}invoke>\n</{tag}{block}>{EOS}'
    )


HISTORY = f"S<｜User｜>U<｜Assistant｜></think>A{EOS}<｜User｜>V<｜Assistant｜>"
RESULTS = (
    "<｜User｜><tool_result>R</tool_result>\n\n<tool_result>Q</tool_result><｜Assistant｜><think>"
)
EFFORT = "Reasoning Effort: 50 (range 1-100, the higher the value, the more thorough the reasoning)"
# What the models' own encoders give for the conversation below.
EXPECTED = {
    V32: f"{BOS}{HISTORY}<think>T</think>C{calls('function_calls')}\n\n<function_results>\n"
    "<result>R</result>\n<result>Q</result>\n</function_results>\n\n<think>",
    V4: f"{BOS}{HISTORY}</think>C{calls('tool_calls')}{RESULTS}",
    V41: f"{BOS}<｜System｜>{EFFORT}\n\n{HISTORY}</think>C{calls('calls', '｜DSML｜ ')}{RESULTS}",
}


@pytest.mark.parametrize(
    ("architecture", "format"), [(V32, "deepseek32"), (V4, "deepseek_v4"), (V41, "deepseek_v41")]
)
async def test_the_bundled_templates(tmp_path, architecture, format):
    served = deepseek(tmp_path, architecture)
    formats = served.model.formats
    assert formats.tool == registry().tool(format)
    items = (
        *(system("S"), user("U"), Thought("Old"), assistant("A"), user("V"), Thought("T")),
        *(assistant("C"), Call(result(1).call_id, "f", '{"a": "é\\"", "b": [1, null]}')),
        *(Call(result(2).call_id, "g", ""), result(2, "Q"), result(1, "R")),
    )
    assert await served.text(*items, thinking=Thinking(effort="low")) == EXPECTED[architecture]
    with_tools = await served.text(*items, tools=(WEATHER,), thinking=Thinking(effort="medium"))
    assert "<think>T</think>" in with_tools and ("Old" in with_tools) == (architecture != V32)
    for thinking, state in (Thinking(False), "closed"), (Thinking(effort="max"), "open"):
        assert formats.state((await served.prompt(user(), thinking=thinking)).opening) == state
    for name, items in CONVERSATIONS.items():
        text = await served.text(*items, tools=(WEATHER,))
        assert all(word in text for word in re.findall(r"Q\w+", repr((items, WEATHER)))), name
