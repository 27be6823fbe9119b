"""A grammar lets a model write its turn the way its own chat template does."""

import json

import pytest

from proxy.core.items import Call, Result, Text, Thought
from proxy.core.request import Thinking
from tests.grammar.test_formats import FULL, TOOLS, oracle, read
from tests.model.models import Served, needs_public, write_public


@needs_public
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen3", "<|im_end|>"),
        ("qwen3.5", "<|im_end|>"),
        ("glm-4.6", "<|observation|>"),
        ("mistral-small-3.2", "</s>"),
        ("command-r7b", "<|END_OF_TURN_TOKEN|>"),
        ("gemma-4", "<|tool_response>"),
    ],
)
async def test_a_forced_turn_may_be_what_the_template_renders(tmp_path, name, end):
    served, asked = Served(write_public(tmp_path, name)), Text("user", "When?")
    formats, fields = served.model.formats, {"tools": TOOLS, "thinking": Thinking(enabled=True)}
    arguments = FULL | {"crew": 3}
    calls = [Call(id, "book", json.dumps(arguments)) for id in ("a1B2c3D4e", "f5G6h7I8j")]
    turn = [Thought("Hm."), *calls, *(Result(call.id, "ok") for call in calls)]
    prompt, whole = await served.prompt(asked, **fields), await served.text(asked, *turn, **fields)
    output = whole.partition("When?" + prompt.text.partition("When?")[2])[2].partition(end)[0]
    assert (await oracle(formats, prompt.opening, mode="required")).accepts(output)
    read_back = read(formats, output, prompt.opening)
    assert [json.loads(call.arguments) for call in read_back.calls] == [arguments] * 2
    assert read_back.thought.strip() == ("Hm." if formats.reasoning else "")
