"""The official SDKs, a proxy and a scripted worker.

`response` and `message` run a script twice, streamed and not. They check every event against the
SDK's types and the order of events, and that both ways give the same answer.
"""

import json
import re
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from proxy.testing import ScriptedWorker, running_proxy, write_model
from tests.images.seeing import SeeingWorker, vision_model
from tests.open_responses import checking_client

shared_loop = pytest.mark.asyncio(loop_scope="module")

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
LEDGER = {
    "command": sys.executable,
    "args": [str(Path(__file__).with_name("ledger_server.py"))],
    "required": True,
}

_WRITTEN_IN_DELTAS = "message", "reasoning", "function_call", "custom_tool_call", "mcp_call"
_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)
_MESSAGE_EVENT = TypeAdapter(RawMessageStreamEvent)
_BETA_EVENT = TypeAdapter(BetaRawMessageStreamEvent)


def think(thought):
    return f"<think>\n{thought}\n</think>\n\n"


@asynccontextmanager
async def rigged(folder, *, model=None, sees=False, **settings):
    model = model or {}
    write, engine = (vision_model, SeeingWorker) if sees else (write_model, ScriptedWorker)
    tokenizer = write(folder / "model", context_length=model.get("context_length", 8192))
    async with engine(tokenizer) as worker:
        model = {"name": "m", "workers": [worker.url], "tokenizer": str(tokenizer)} | model
        async with running_proxy({"models": [model]} | settings) as url:
            rig = Rig(worker, url)
            async with rig.openai, rig.anthropic:
                yield rig


class Rig:
    def __init__(self, worker, url):
        self.worker, self.url = worker, url
        self.openai = checking_client(url, "alice")
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="alice", max_retries=0)
        self.events = []
        self.warnings = ""

    @property
    def prompt(self):
        return self.worker.requests[-1].text

    @property
    def sampling(self):
        return self.worker.requests[-1].sampling

    async def create(self, *replies, **body):
        self.worker.queue(*replies)
        raw = await self.openai.responses.with_raw_response.create(model="m", **body)
        self.warnings = raw.headers.get("x-proxy-warning", "")
        return Response.model_validate(raw.http_response.json())

    async def stream(self, *replies, **body):
        self.worker.queue(*replies)
        async with self.openai.responses.stream(model="m", **body) as stream:
            self.events = [_plain(event) async for event in stream]
        check_response_events(self.events)
        return Response.model_validate(self.events[-1]["response"])

    async def response(self, *replies, **body):
        body = {"input": "Hi"} | body
        whole = await self.create(*replies, **body)
        streamed = await self.stream(*replies, **body)
        assert _timeless(streamed) == _timeless(whole)
        return streamed

    async def message(self, *replies, beta=False, **body):
        body = {"model": "m", "max_tokens": 1000, "messages": [user("Hi")]} | body
        api = self.anthropic.beta.messages if beta else self.anthropic.messages
        self.worker.queue(*replies, *replies)
        raw = await api.with_raw_response.create(timeout=60, **body)
        self.warnings = raw.headers.get("x-proxy-warning", "")
        whole = (BetaMessage if beta else Message).model_validate(raw.http_response.json())
        async with api.stream(**body) as stream:
            events = [_plain(event) async for event in stream]
            streamed = await stream.get_final_message()
        self.events = [e for e in events if e["type"].startswith(("message_", "content_block_"))]
        for event in self.events:
            (_BETA_EVENT if beta else _MESSAGE_EVENT).validate_python(event)
        order = " ".join(event["type"].removeprefix("content_block_") for event in self.events)
        assert re.fullmatch(
            "message_start( start( delta)* stop)* message_delta message_stop", order
        )
        assert _timeless(streamed) == _timeless(whole)
        return streamed


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def kinds(items):
    return [item.type for item in items]


def check_response_events(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"] for event in events[:2]] == ["response.created", "response.in_progress"]
    written, done = {}, {}
    for event in events:
        _RESPONSE_EVENT.validate_python(event)
        kind, index = event["type"], event.get("output_index")
        assert index not in done
        if kind == "response.output_item.added":
            assert index == len(written)
            written[index] = {"id": event["item"]["id"], "text": ""}
        elif kind == "response.output_item.done":
            done[index] = event["item"]
        elif index is not None and "command_index" not in event:
            assert event["item_id"] == written[index]["id"]
            written[index]["text"] += event.get("delta", "")
    output = _bare(events[-1]["response"]["output"])
    assert _bare([done[index] for index in written]) == output
    for index, item in enumerate(output):
        if item["type"] in _WRITTEN_IN_DELTAS:
            text = item["content"][0]["text"] if "content" in item else item.get("input")
            assert written[index] == {"id": item["id"], "text": item.get("arguments", text)}


def _plain(model):
    return model.to_dict(warnings=False)


def _bare(value):
    """Without nulls, and without what the SDKs' helpers add."""
    if isinstance(value, list):
        return [_bare(member) for member in value]
    if isinstance(value, dict):
        return {k: _bare(v) for k, v in value.items() if v is not None and "parsed" not in k}
    return value


def _timeless(answer):
    """Without what differs between two runs: ids, times, and the split of cached tokens."""
    body = _bare(_plain(answer))
    usage = body.pop("usage")
    prompt = usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)
    text = json.dumps([body, prompt, usage["output_tokens"]], sort_keys=True)
    return re.sub(r'"(\w*id|\w+_at)": [^,}]+', r"\1", text)
