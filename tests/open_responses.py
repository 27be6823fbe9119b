"""Checks what a test's client gets from `/v1/responses` against the Open Responses specification.

The specification is not part of the project. Where it is absent, nothing is checked.

OpenAI's API has more kinds of items, tools and events than the specification. Those are set aside
here, and `tests.api.rig` checks them against the SDK's types. In a conflict, OpenAI's API wins.
"""

import json
from functools import cache
from pathlib import Path

import httpx2
import jsonschema_rs
import openai
import pytest

FOLDER = Path(__file__).parents[2] / "shared" / "open-responses"
SPECIFICATION = FOLDER / "openapi.json"
needs_specification = pytest.mark.skipif(
    not SPECIFICATION.exists(), reason=f"the Open Responses specification is not in {FOLDER}"
)
_ITEMS = {"message", "function_call", "function_call_output", "reasoning", "compaction"}
_OBJECTS = {"response": "ResponseResource", "response.compaction": "CompactResource"}


@cache
def _schemas():
    schemas = json.loads(SPECIFICATION.read_bytes())["components"]["schemas"]
    schemas["JsonSchemaResponseFormat"]["properties"]["schema"] = {"type": "object"}
    schemas["ReasoningEffortEnum"]["enum"] += ["minimal", "max"]
    return schemas


@cache
def _events():
    return {
        schema["properties"]["type"]["enum"][0].replace(".reasoning.", ".reasoning_text."): name
        for name, schema in _schemas().items()
        if name.endswith("StreamingEvent")
    }


@cache
def _validator(name):
    root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": _schemas()}}
    return jsonschema_rs.Draft202012Validator(root)


def _validate(name, value):
    faults = [f"{x.instance_path}: {x.message[-300:]}" for x in _validator(name).iter_errors(value)]
    assert not faults, f"not a valid {name}: {faults}"


def _functions(tools):
    return [tool for tool in tools if tool["type"] == "function"]


def _standard(response):
    """Without what only OpenAI's API has."""
    response = response | {"output": [x for x in response["output"] if x["type"] in _ITEMS]}
    if "tools" in response:
        response["tools"] = _functions(response["tools"])
    match response.get("tool_choice"):
        case {"type": "allowed_tools", "tools": tools} as choice:
            response["tool_choice"] = choice | {"tools": _functions(tools)}
        case {"type": kind} if kind != "function":
            response["tool_choice"] = "required"
    return response


def check_body(body):
    if SPECIFICATION.exists() and (name := _OBJECTS.get(body.get("object"))):
        _validate(name, _standard(body))


def check_event(event):
    assert type(event["sequence_number"]) is int
    if not SPECIFICATION.exists() or (name := _events().get(event["type"])) is None:
        return
    event = event | {"type": event["type"].replace(".reasoning_text.", ".reasoning.")}
    if "response" in event:
        event["response"] = _standard(event["response"])
    if "item" in event and event["item"]["type"] not in _ITEMS:
        event["item"] = None
    _validate(name, event)


class _CheckedEvents(httpx2.AsyncByteStream):
    def __init__(self, stream):
        self._stream = stream
        self._last = None

    async def __aiter__(self):
        rest = b""
        async for chunk in self._stream:
            *blocks, rest = (rest + chunk).split(b"\n\n")
            for block in blocks:
                self._last = block
                if block != b"data: [DONE]" and not block.startswith(b":"):
                    name, data = block.split(b"\ndata: ")
                    check_event(event := json.loads(data))
                    assert name.decode() == f"event: {event['type']}"
            yield chunk
        assert (self._last, rest) == (b"data: [DONE]", b"")

    async def aclose(self):
        await self._stream.aclose()


async def _check(reply):
    if reply.is_success and reply.url.path.startswith("/v1/responses"):
        if reply.headers["content-type"].startswith("text/event-stream"):
            reply.stream = _CheckedEvents(reply.stream)
        else:
            check_body(json.loads(await reply.aread()))


def checking_client(url, key):
    """OpenAI's SDK. It is the bytes that are checked, before the SDK has filled anything in."""
    http = openai.DefaultAsyncHttpxClient(event_hooks={"response": [_check]})
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)
