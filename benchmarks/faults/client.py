"""Asking the proxy on any API, and judging what comes back."""

import asyncio
import io
from collections import Counter
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager
from typing import Any

import aiohttp
import msgspec
import openai

from benchmarks.faults.processes import HANG

CHAT, RESPONSES, MESSAGES = APIS = "chat/completions", "responses", "messages"
SOCKET = "websocket"
_ENDS = ("response.completed", "response.incomplete", "response.failed", "error")
encode, decode = msgspec.json.encode, msgspec.json.decode


class Wrong(Exception):
    """A success with the wrong answer, or with part of it."""


class Failed(Exception):
    def __init__(self, status: int, error: Any) -> None:
        super().__init__(f"{status} {str(error)[:200]}")
        self.status = status


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Wrong(f"{got!r:.100} in place of {wanted!r:.100}")


def asking(api: str, content: object, **fields: object) -> dict[str, Any]:
    body = {"model": "m", "input" if api == RESPONSES else "messages": [user(content)]}
    return body | ({"max_tokens": 10**6} if api == MESSAGES else {}) | fields


def user(content: object) -> dict[str, Any]:
    return {"role": "user", "content": content}


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self.session, self.url = session, url
        self.outcomes: Counter[tuple[str, str]] = Counter()
        """By the kind of work, and `ok`, `wrong` or `failed`."""
        self.faults: Counter[str] = Counter()

    async def judge(self, kind: str, work: Awaitable[str | None]) -> str:
        try:
            async with asyncio.timeout(HANG):
                told, outcome = await work or "ok", "ok"
        except (
            Wrong,
            Failed,
            OSError,
            aiohttp.ClientError,
            openai.APIError,
            aiohttp.WSMessageTypeError,
        ) as error:
            told = outcome = "wrong" if isinstance(error, Wrong) else "failed"
            self.faults[f"{kind}: {type(error).__name__} {error}"] += 1
        self.outcomes[kind, outcome] += 1
        return told

    async def post(self, path: str, body: object, key: str = "bench") -> Any:
        """The reply's JSON, or the list of a stream's events. Without a body, it is a GET."""
        if path == SOCKET:
            async with self.socket() as socket:
                return await turn(socket, body)
        headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
        data = io.BytesIO(body if isinstance(body, bytes) else encode(body))  # Sent in pieces.
        path = path if path.startswith("/") else f"/v1/{path}"
        method, data = ("GET", None) if body is None else ("POST", data)
        async with self.session.request(method, path, data=data, headers=headers) as reply:
            if reply.status != 200:
                raise Failed(reply.status, (await reply.json())["error"]["message"])
            whole = await reply.read()
        if reply.content_type == "application/json":
            return await asyncio.to_thread(_read, whole)
        events = [_read(x[6:]) for x in whole.split(b"\n") if x.startswith(b"data: {")]
        if error := next((each["error"] for each in events if each.get("error")), None):
            raise Failed(400 if error["type"] == "invalid_request_error" else 500, error["message"])
        return events

    def socket(self) -> AbstractAsyncContextManager[aiohttp.ClientWebSocketResponse]:
        return self.session.ws_connect("/v1/responses", max_msg_size=0)

    async def ask(self, api: str, body: object, key: str = "bench") -> str:
        return said(api, await self.post(api, body, key))


async def turn(socket: aiohttp.ClientWebSocketResponse, body: object) -> list[Any]:
    """The events of one response over a WebSocket."""
    data = body if isinstance(body, bytes) else encode(body)
    await socket.send_frame(b'{"type":"response.create",' + data[1:], aiohttp.WSMsgType.TEXT)
    events: list[Any] = []
    while not events or events[-1]["type"] not in _ENDS:
        events.append(_read((await socket.receive_str()).encode()))
    if error := events[-1].get("error") or events[-1]["response"]["error"]:
        raise Failed(events[-1].get("status", 500), error["message"])
    return events


def _read(data: bytes) -> Any:
    """Without the alternatives of logprobs, which would take gigabytes here."""
    if len(data) > 2**20 and b'"top_logprobs":[{' in data:
        first, *rest = data.split(b'"top_logprobs":[{"token"')
        data = b'"top_logprobs":[]'.join([first, *(x.partition(b"]}]")[2] for x in rest)])
    return decode(data)


def said(api: str, reply: Any) -> str:
    """The text of a reply that ended normally, and then the arguments of its calls, unspaced."""
    streamed = isinstance(reply, list)
    if api in (RESPONSES, SOCKET):
        response = reply[-1].get("response", {}) if streamed else reply
        expect(response.get("status"), "completed")
        messages = (item for item in response["output"] if item["type"] == "message")
        text = "".join(part["text"] for item in messages for part in item["content"])
        if streamed:
            deltas = (x["delta"] for x in reply if x["type"] == "response.output_text.delta")
            expect("".join(deltas), text)
        calls = (item for item in response["output"] if item["type"] == "function_call")
        return text + "".join(call["arguments"] for call in calls).replace(" ", "")
    if api == MESSAGES:
        parts = [each.get("delta", {}) for each in reply] if streamed else reply["content"]
        expect(
            (parts[-2] if streamed else reply).get("stop_reason") in ("end_turn", "tool_use"), True
        )
        calls = (
            encode(x["input"]).decode() if "input" in x else x.get("partial_json", "")
            for x in parts
        )
        return "".join(part.get("text", "") for part in parts) + "".join(calls).replace(" ", "")
    choices = [x for each in (reply if streamed else [reply]) for x in each["choices"]]
    first = [each for each in choices if each["index"] == 0]
    expect(first[-1]["finish_reason"] in ("stop", "tool_calls"), True)
    parts = [x.get("delta") or x.get("message") or {"content": x.get("text")} for x in first]
    calls = (
        x["function"].get("arguments", "") for part in parts for x in part.get("tool_calls") or ()
    )
    return "".join(part.get("content") or "" for part in parts) + "".join(calls).replace(" ", "")
