"""What a tool is sent, and what the model is shown of its result."""

import json

import pytest

from proxy.middleware.mcp.nulls import without_nulls
from tests.harness import call
from tests.middleware.mcp.conversation import mcp_calls, outputs, with_tools

BOATS = {"boats": ["Ada", "Bea"], "more": False}


async def test_structured_content_is_added_unless_the_text_carries_it(model, harbour):
    added = [
        (["2 boats found."], BOATS),
        (['{"boats": ["Ada"], "more": false}'], BOATS),
        (["Booked."], {"status": "ok"}),
        (["Ada", "Cy"], {"result": ["Ada", "Bea"]}),
        ([], {"result": []}),
    ]
    carried = [
        ([json.dumps(BOATS, indent=2)], BOATS),
        (["2 boats found.", json.dumps(dict(reversed(BOATS.items())))], BOATS),
        ([f"Found [2]:\n```json\n{json.dumps(BOATS)}\n```"], BOATS),
        (["calm\n"], {"content": "calm"}),
        (["4.0"], {"result": 4}),
        (["Ada", "Bea"], {"result": ["Ada", "Bea"]}),
    ]
    calls = "".join(call("report", texts=texts, data=data) for texts, data in added + carried)
    async with with_tools(model, harbour, calls, "Two.", server={"allow": ["report"]}) as s:
        reply = await s.chat()
    assert outputs(reply) == [
        *("\n".join([*texts, json.dumps(data, separators=(",", ":"))]) for texts, data in added),
        *("\n".join(texts) for texts, _ in carried),
    ]
    assert '2 boats found.\n{"boats":["Ada","Bea"]' in s.worker.requests[1].text


async def test_null_for_an_optional_argument_leaves_it_to_its_default(model, harbour):
    boat = {"name": "Ada", "length": None, "owner": None}
    calls = call("fleet", boats=[boat], limit=None) + call("echo", text=None, times=None)
    async with with_tools(model, harbour, calls, "One.", server={"allow": ["fleet", "echo"]}) as s:
        ran, refused = mcp_calls(await s.chat())
    assert json.loads(ran["output"]) == {"name": "Ada", "length": 10, "owner": None}
    assert json.loads(ran["arguments"]) == {"boats": [boat], "limit": None}
    assert 'at text: null is not of type "string"' in refused["output"]


def holding(**properties):
    return {"type": "object", "properties": properties}


TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("inner", "written", "sent"),
    [
        (holding(a={"enum": ["x"]}, b={}), {"a": None, "b": None}, {"b": None}),
        (holding(a=TEXT | {"nullable": True}, b=TEXT), {"a": None, "b": None}, {"a": None}),
        ({"anyOf": [holding(a=TEXT), {"type": "null"}]}, {"a": None}, {}),
        ({"$ref": "#"}, {"value": {"value": None}}, {"value": {}}),
        ({"additionalProperties": holding(a=TEXT)}, {"k": {"a": None}}, {"k": {}}),
        ({"prefixItems": [{}, holding(a=TEXT)]}, [{"a": None}] * 2, [{"a": None}, {}]),
        ({"additionalProperties": TEXT}, {"k": None}, {"k": None}),
        ({"items": TEXT}, [None], [None]),
    ],
)
def test_only_declared_members_that_cannot_be_null_are_removed(inner, written, sent):
    arguments = without_nulls(holding(value=inner), json.dumps({"value": written}))
    assert json.loads(arguments) == {"value": sent}
