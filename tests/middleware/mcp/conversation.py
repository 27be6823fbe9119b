"""What the tests of the loop share."""

import json

from tests.harness import stack


def with_tools(model, harbour, *replies, server=None, loop=None, **options):
    servers = {"harbour": harbour.table(**server or {})}
    # Checking grammars would start a process for each test.
    middleware = {"mcp": loop or {}, "constraints": {"compile_seconds": 0}}
    middleware |= options.pop("middleware", {})
    return stack(model, *replies, mcp={"servers": servers}, middleware=middleware, **options)


def mcp_calls(completion):
    return completion.choices[0].message.model_extra.get("mcp_calls", [])


def outputs(completion):
    return [each["output"] for each in mcp_calls(completion)]


def answered(completion, text="high at noon"):
    """The assistant's message as a plain client keeps it, and results for its calls."""
    message = completion.choices[0].message
    calls = [json.loads(each.model_dump_json()) for each in message.tool_calls]
    return [
        {"role": "assistant", "content": message.content, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each["id"], "content": text} for each in calls),
    ]


def in_order(text, *parts):
    """Whether each part occurs exactly once, in this order."""
    places = [text.find(part) for part in parts]
    return all(text.count(part) == 1 for part in parts) and places == sorted(places)
