"""The cases through the whole proxy, where tokens stand between the model and the scanner."""

import json
import re

import pytest

from proxy.core.items import Call
from proxy.testing import Reply, ScriptedWorker, running_proxy, write_model
from tests.formats.reading import cases, formats, typed
from tests.harness import ASK, TIDE, call, clients, stack

CASES = cases("outputs.jsonl")
TEMPLATE = "{{ messages[0].content }}{% if add_generation_prompt %}Reply:{{ opener }}{% endif %}"
TOKEN = re.compile(
    r"<[|｜](?!DSML)[^<>\s]+>|<\w+\|>|｜DSML｜|\[/?[A-Z_]+\]|◁/?think▷|\]<\]minimax\[>\["
    r"|</?(?:minimax:)?(?:think|tool_call|arg_key|arg_value)>"
)
"""What the families' own vocabularies have as one token."""
TOKENS = sorted({token for case in CASES for token in TOKEN.findall(case["output"])})
END_OF_TURN = ("<|call|>", "<|return|>")


def names(case):
    return case["tool_format"] or "passthrough", case["reasoning_format"] or "passthrough"


def model_of(folder, special):
    model = write_model(folder, template=TEMPLATE, tokens=TOKENS, special=TOKENS * special)
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    ends = [x["id"] for x in added if x["content"] in ("<|im_end|>", *END_OF_TURN)]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return model


def spell(worker, case):
    """The output in bytes, whose ids are their values, but for the tokens that end a thought."""
    ends = "".join(formats(*names(case)).scanner("", ()).spelling.ends)
    pieces = re.split(f"({TOKEN.pattern})", case["output"])
    return [id for x in pieces for id in (worker.encode(x) if x in ends else x.encode())]


def reading(completion):
    (choice,) = completion.choices
    message = choice.message
    calls = [
        typed(x.function.name, json.loads(x.function.arguments)) for x in message.tool_calls or ()
    ]
    thought = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    text = message.content or None
    return thought and thought.strip(), text and text.strip(), calls, choice.finish_reason


@pytest.mark.parametrize("special", [True, False], ids=["special", "ordinary"])
async def test_cases_with_markers_as_tokens_and_spelled_out(tmp_path, special):
    model = model_of(tmp_path, special)
    async with ScriptedWorker(model) as worker:
        shared = {"workers": [worker.url], "tokenizer": str(model)}
        models = [
            {"name": f"{tool}+{thought}", "tool_format": tool, "reasoning_format": thought} | shared
            for tool, thought in sorted({*map(names, CASES)})
        ]
        async with running_proxy({"models": models}) as url, clients(url, worker) as proxy:
            for case in CASES:
                expected, cut = case["expect"], case["finish"] == "length"
                calls = [typed(**each) for each in expected["tool_calls"]]
                finish = "length" if cut else "tool_calls" if calls else "stop"
                wanted = (expected["reasoning"], expected["content"], calls, finish)
                opener = formats(*names(case)).reasoning.open if case["starts_in_reasoning"] else ""
                spelled = worker.encode(case["output"]) if special else spell(worker, case)
                for ask, ids in (
                    (proxy.chat, worker.encode(case["output"])),
                    (proxy.streamed, spelled),
                ):
                    worker.queue(Reply(ids=ids, per_chunk=16))
                    reply = await ask(
                        ASK,
                        max_tokens=len(ids) + (not cut),
                        extra_body={
                            "model": "+".join(names(case)),
                            "chat_template_kwargs": {"opener": opener},
                            **({"tools": case["tools"]} if case["tools"] else {}),
                        },
                    )
                    assert reading(reply) == wanted, case["id"]


async def test_a_special_token_is_data_in_arguments_and_hidden_elsewhere(model):
    output = "So<|im_start|>." + call("get_tide", port="a<|im_start|>b") + "<|im_start|>"
    async with stack(model, output) as proxy:
        reply = await proxy.chat(tools=[TIDE])
    expected = [typed("get_tide", {"port": "a<|im_start|>b"})]
    assert reading(reply) == (None, "So.", expected, "tool_calls")


@pytest.mark.parametrize(
    ("arguments", "closers", "finish"),
    [
        ('{"port": Cork,}', "}\n</tool_call>", "tool_calls"),
        ('{"port": Cork,}', "", "tool_calls"),
        ('{"port": ["a"', "</tool_call>", "tool_calls"),
        ('{"port": "a}', "", "length"),
        ('{"port": Cork, "a": {}', "", "length"),
    ],
)
async def test_a_malformed_call_is_not_taken_for_one_cut_off(model, arguments, closers, finish):
    output = '<tool_call>\n{"name": "get_tide", "arguments": ' + arguments + closers
    async with stack(model, output) as proxy:
        (choice,) = (await proxy.chat(tools=[TIDE])).choices
    (written,) = choice.message.tool_calls
    assert (written.function.arguments, choice.finish_reason) == (arguments, finish)


async def test_a_strict_call_is_read_as_the_branch_of_the_schema_that_it_fits(model):
    def branch(kind):
        properties = {"v": {"type": kind}, "kind": {"const": kind}}
        return {"type": "object", "properties": properties, "required": ["v", "kind"]}

    schema = {"oneOf": [branch("string"), branch("integer")]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    sent = [{"v": "3", "kind": "string"}, {"v": 3, "kind": "integer"}]
    calls = formats("qwen_xml").tool.write([Call("", "f", json.dumps(each)) for each in sent])
    async with stack(model, "So.\n\n" + calls, model_settings={"tool_format": "qwen_xml"}) as proxy:
        reply = await proxy.chat(tools=tools)
    assert reading(reply)[2:] == ([typed("f", each) for each in sent], "tool_calls")
    assert reply.choices[0].message.content == "So."
