"""The bad inputs. Each is within the stated limits, or nearly so, and is as costly as it can be.

An input is served with the right answer, or refused with a 4xx. Anything else is a failure.
"""

import asyncio
import base64
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec import Raw

from benchmarks.faults.client import (
    APIS,
    CHAT,
    MESSAGES,
    RESPONSES,
    SOCKET,
    Client,
    Failed,
    asking,
    encode,
    expect,
    said,
    user,
)
from benchmarks.faults.model import RESULTS, words
from tests.images.pictures import RED, png, uri

Input = Callable[[Client], Awaitable[str]]
MB = 10**6
COMPACT = f"{RESPONSES}/compact"


def many(member: object, count: int, brackets: bytes = b"[]") -> Raw:
    """A list or an object of like members, in which each `#` is the member's number."""
    one = encode(member)[1:-1] if brackets == b"{}" else encode(member)
    members = (
        [one.replace(b"#", b"%d" % at) for at in range(count)] if b"#" in one else [one] * count
    )
    return Raw(brackets[:1] + b",".join(members) + brackets[1:])


def keys(member: dict[str, object], count: int) -> Raw:
    return many(member, count, b"{}")


def text(api: str, words: str) -> dict[str, object]:
    return {"type": "input_text" if api == RESPONSES else "text", "text": words}


def image(api: str, data: bytes) -> dict[str, object]:
    if api == MESSAGES:
        source = {"media_type": "image/png", "data": base64.b64encode(data).decode()}
        return {"type": "image", "source": source | {"type": "base64"}}
    if api == RESPONSES:
        return {"type": "input_image", "image_url": uri(data)}
    return {"type": "image_url", "image_url": {"url": uri(data)}}


def tool(api: str, name: str, schema: object, **more: object) -> dict[str, object]:
    if api == MESSAGES:
        return {"name": name, "input_schema": schema} | more
    function = {"name": name, "parameters": schema} | more
    return {"type": "function"} | (function if api == RESPONSES else {"function": function})


def called(api: str, arguments: Raw) -> list[dict[str, object]]:
    """A call in a history, and its result."""
    if api == MESSAGES:
        use = {"type": "tool_use", "id": "c", "name": "f", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": "c", "content": "done"}
        return [{"role": "assistant", "content": [use]}, user([result])]
    function = {"name": "f", "arguments": bytes(arguments).decode()}
    if api == RESPONSES:
        result = {"type": "function_call_output", "call_id": "c", "output": "done"}
        return [{"type": "function_call", "call_id": "c"} | function, result]
    calls = [{"id": "c", "type": "function", "function": function}]
    result = {"role": "tool", "tool_call_id": "c", "content": "done"}
    return [{"role": "assistant", "tool_calls": calls}, result]


def fields(count: int) -> dict[str, object]:
    return {"type": "object", "properties": keys({"p#": {"type": "string"}}, count)}


def bodies(api: str) -> dict[str, Callable[[], object]]:
    """What every API can be sent."""
    ask, field = partial(asking, api), "input" if api == RESPONSES else "messages"
    answer = {"role": "assistant", "content": "Seen."}

    def history(*items: object, **more: object) -> object:
        return ask("", **more) | {field: items}

    def turns(count: int, content: object, **more: object) -> object:
        pairs = bytes(many([user(content), answer], count)).replace(b"],[", b",")
        return history(Raw(pairs[2:-2]), user("Well?"), **more)

    def unknown(count: int, **more: object) -> bytes:
        return encode(ask("Hi", **more))[:-1] + b"," + bytes(keys({"k#": 1}, count))[1:]

    def parts(part: object, count: int, **more: object) -> object:
        return history(user(many(part, count)), answer, user("Well?"), **more)

    dot, up = image(api, png(RED, 1)), {"model": "upstream"}
    return {
        "30 MB of spaces": lambda: ask(" " * 30 * MB),
        "30 MB with an emoji": lambda: ask("word " * 6 * MB + "😀"),
        "a prompt of a million tokens": lambda: ask("word " * 200_000),
        "300,000 parts": lambda: parts(text(api, "a"), 300_000),
        "490,000 unknown parts": lambda: parts({"type": "x"}, 490_000),
        "130,000 images": lambda: parts(dot, 130_000),
        "9,000 images": lambda: parts(dot, 9_000),
        "an image of 20 MB": lambda: parts(image(api, png(RED, 1) + bytes(20 * MB)), 1),
        "490,000 unknown keys": lambda: unknown(490_000),
        "990,000 unknown keys": lambda: unknown(990_000),
        "490,000 lists in a field": lambda: ask("Hi", junk=many([], 490_000)),
        "a message of 240,000 keys": lambda: history(
            Raw(encode(user("Hi"))[:-1] + b"," + bytes(keys({"k#": 1}, 240_000))[1:])
        ),
        "9,999 messages": lambda: turns(4_999, [text(api, "#")] * 60),
        "1,024 tools of 300 fields": lambda: ask(
            "Hi", tools=many(tool(api, "f#", fields(300)), 1024)
        ),
        "1,024 tools, one required": lambda: ask(
            "[[calls 1]]",
            tools=many(tool(api, "f#", fields(20), strict=True), 1024),
            tool_choice={"type": "any"} if api == MESSAGES else "required",
        ),
        "a tool of 160,000 fields": lambda: ask("Hi", tools=[tool(api, "f", fields(160_000))]),
        "arguments of 490,000 lists": lambda: history(
            user("Hi"), *called(api, Raw(b'{"a":%b}' % many([], 490_000)))
        ),
        "240,000 biases": lambda: ask("Hi", logit_bias=keys({"#": 1}, 240_000)),
        "template arguments of 490,000 lists": lambda: ask(
            "Hi", chat_template_kwargs={"a": many([], 490_000)}
        ),
        "a schema of 160,000 fields": lambda: ask(
            "[[write {}|1]]", structured_outputs={"json": fields(160_000)}
        ),
        "a schema of 490,000 lists in a string": lambda: ask(
            "[[write {}|1]]",
            structured_outputs={"json": Raw(b'"{\\"a\\":%b}"' % many([], 490_000))},
        ),
        "a schema of 2 million lists in escapes": lambda: ask(
            "[[write {}|1]]",
            structured_outputs={"json": Raw(b'"{\\"a\\":[%b0]}"' % (b"\\u005b]\\u002c" * 2 * MB))},
        ),
        "900,000 choices": lambda: ask("Hi", structured_outputs={"choice": many("ok#", 900_000)}),
        "300,000 parts, to an upstream": lambda: parts(text(api, "a"), 300_000, **up),
        "9,000 images, to an upstream": lambda: parts(dot, 9_000, **up),
        "490,000 unknown keys, to an upstream": lambda: unknown(490_000, **up),
        "9,999 messages, to an upstream": lambda: turns(4_999, "word " * 1200, **up),
        "30 MB with an emoji, to an upstream": lambda: ask("word " * 6 * MB + "😀", **up),
    }


def others() -> dict[tuple[str, str], Callable[[], object]]:
    """For one route each."""
    model, plain = {"model": "m"}, bodies(RESPONSES)

    def search(count: int, schema: object, **more: object) -> object:
        deferred = many(tool(RESPONSES, "f#", schema, defer_loading=True, **more), count)
        tools = [{"type": "tool_search"}, Raw(bytes(deferred)[1:-1])]
        return asking(RESPONSES, "[[find f0|k]]", tools=tools)

    def edited(api: str, edits: object) -> object:
        """A history of 1,500 calls, and of 600,000 tokens."""
        pair = bytes(many(called(api, Raw(b'{"a":"%b"}' % (b"word " * 60))), 1500))
        items = [user("Hi"), Raw(pair.replace(b"],[", b",")[2:-2]), user("Well?")]
        field = "input" if api == RESPONSES else "messages"
        return asking(api, "", context_management=edits) | {field: items}

    trigger = {"trigger": {"type": "input_tokens", "value": 50_000}}
    return {
        **{(SOCKET, x): plain[x] for x in ("30 MB of spaces", "300,000 parts", "9,999 messages")},
        (SOCKET, "30 MB with an emoji, to an upstream"): plain[
            "30 MB with an emoji, to an upstream"
        ],
        **{(COMPACT, x): plain[x] for x in ("300,000 parts", "9,999 messages", "9,000 images")},
        (RESPONSES, "compacting 1,500 calls"): lambda: edited(
            RESPONSES, [{"type": "compaction", "compact_threshold": 50_000}]
        ),
        (MESSAGES, "compacting 1,500 calls"): lambda: edited(
            MESSAGES, {"edits": [{"type": "compact_20260112"} | trigger]}
        ),
        (MESSAGES, "clearing 1,500 calls"): lambda: edited(
            MESSAGES, {"edits": [{"type": "clear_tool_uses_20250919"} | trigger]}
        ),
        (RESPONSES, "a search of 1,000 tools of 300 fields"): lambda: search(1000, fields(300)),
        (RESPONSES, "a search of 30 MB of tools"): lambda: search(
            1000, {"type": "object"}, description="word# " * 3700
        ),
        ("conversations", "300,000 parts"): lambda: {
            "items": [user(many(text(RESPONSES, "a"), 300_000))]
        },
        ("embeddings", "an answer of 60 MB"): lambda: {"model": "upstream", "dimensions": 6 * MB},
        (RESPONSES, "240,000 keys of metadata"): lambda: asking(
            RESPONSES, "Hi", metadata=keys({"k#": "v"}, 240_000), stream=True
        ),
        (RESPONSES, "30 MB in a tool, streamed"): lambda: asking(
            RESPONSES,
            "Hi",
            tools=[tool(RESPONSES, "f", {}, description="word " * 6 * MB)],
            model="upstream",
            stream=True,
        ),
        ("completions", "990,000 ids"): lambda: model | {"prompt": many(97, 990_000)},
        ("completions", "990,000 prompts"): lambda: model | {"prompt": many("a", 990_000)},
        ("/tokenize", "a million tokens with their pieces"): lambda: (
            model | {"content": "word " * 200_000, "with_pieces": True}
        ),
        ("/tokenize", "300,000 parts"): lambda: asking(CHAT, many(text(CHAT, "a"), 300_000)),
        ("/detokenize", "990,000 ids"): lambda: model | {"tokens": many(97, 990_000)},
        ("embeddings", "990,000 texts"): lambda: {"model": "upstream", "input": many("a", 990_000)},
        ("messages/count_tokens", "300,000 parts"): lambda: asking(
            MESSAGES, many(text(MESSAGES, "a"), 300_000)
        ),
    }


def outputs(api: str) -> Iterator[tuple[str, object, str]]:
    """Small requests for large replies, and the text of each reply."""
    ask, tools = partial(asking, api), [tool(api, "f", {"type": "object"})]
    scored = {"logprobs": True} if api == CHAT else {}
    for form, stream in ("", False), (", streamed", True):
        for count in () if api == MESSAGES else (20_000, 100_000):
            body = ask(f"[[say a|{count}|0]]", stream=stream, top_logprobs=20, **scored)
            yield f"{count:,} tokens with 20 logprobs{form}", body, words("a", count)
        body = ask("[[say a|200000|0]]", stream=stream)
        yield f"200,000 tokens{form}", body, words("a", 200_000)
        yield f"1,500 calls{form}", ask("[[calls 1500]]", tools=tools, stream=stream), "{}" * 1500
        body = ask("[[argue 30000]]", tools=tools, stream=stream)
        yield f"a call of 30,000 values{form}", body, encode({"rows": [0] * 30_000}).decode()
    if api == CHAT:
        body = ask("[[say a|2000|0]]", n=32, top_logprobs=20, **scored)
        yield "32 choices with 20 logprobs", body, words("a", 2000)
        yield "32 choices for a million tokens", ask("word " * 200_000, n=32), "ok"
        body = ask("word " * 200_000, return_token_ids=True)
        yield "the ids of a million tokens", body, "ok"


async def send(path: str, build: Callable[[], object], wanted: str, client: Client) -> str:
    body = build()
    try:
        reply = await client.post(path, body)
    except Failed as error:
        if error.status >= 500:
            raise
        return str(error)[:60]
    if path in (*APIS, SOCKET):
        expect(said(path, reply), wanted)
    return "200"


async def flood(client: Client) -> str:
    body = encode(asking(CHAT, "word " * 6_200_000, model="upstream"))
    sent = [send(CHAT, lambda: body, "ok", client) for _ in range(32)]
    return " ".join(sorted(set(await asyncio.gather(*sent))))


async def abandoned(client: Client) -> str:
    """They must not hold up the long prompt that follows them."""
    body = encode(asking(CHAT, " " * 30 * MB))
    with suppress(TimeoutError):
        async with asyncio.timeout(0.7):
            await asyncio.gather(*(send(CHAT, lambda: body, "ok", client) for _ in range(2)))
    return await send(CHAT, lambda: asking(CHAT, "word " * 20_000), "ok", client)


async def unread(client: Client) -> str:
    """Clients that stop reading a long reply, and then hang up."""
    body = asking(CHAT, "[[say a|100000|0]]", stream=True, logprobs=True, top_logprobs=20)

    async def ask() -> str:
        async with client.session.post(f"/v1/{CHAT}", json=body) as reply:
            await asyncio.sleep(2)
            expect(reply.status, 200)
        return "200"

    return max(await asyncio.gather(*(ask() for _ in range(4))))


async def continued(field: str, build: Callable[[], dict[str, object]], client: Client) -> str:
    """Stores something large, lists it, and goes on from it."""
    if field == "conversation":
        key = (await client.post("conversations", {}))["id"]
        await client.post(RESPONSES, build() | {field: key})
        paths = [f"conversations/{key}/items"]
    else:
        key = (await client.post(RESPONSES, build()))["id"]
        paths = [f"responses/{key}", f"responses/{key}/input_items"]
    for path in paths:
        await client.post(path, None)
    return await send(
        RESPONSES, lambda: asking(RESPONSES, "[[say ok|2|0]]", **{field: key}), "ok", client
    )


def catalogue() -> dict[str, Input]:
    """In a mixed order, in which every kind of input comes once before any comes on another API."""
    inputs, seen = [*_inputs().items()], Counter[str]()
    random.Random(0).shuffle(inputs)

    def rank(name: str) -> int:
        path, kind = name.split(": ")
        if path not in ("chat", RESPONSES, MESSAGES) or kind == "300,000 parts":
            return 1
        seen[kind] += 1
        return seen[kind]

    return dict(sorted(inputs, key=lambda each: rank(each[0])))


def _inputs() -> dict[str, Input]:
    inputs: dict[str, Input] = {"chat: 32 bodies of 31 MB": flood, "chat: abandoned": abandoned}
    inputs["chat: replies left unread"] = unread

    def add(path: str, name: str, build: Callable[[], object], wanted: str) -> None:
        inputs[f"{path.strip('/').replace(CHAT, 'chat')}: {name}"] = partial(
            send, path, build, wanted
        )

    for name in RESULTS:
        source = [{"type": "mcp", "server_label": "raw", "require_approval": "never"}]
        body = partial(asking, RESPONSES, f"[[fetch {name}]]", tools=source)
        add(RESPONSES, f"an MCP result of {name}", body, "ok")
    for api in APIS:
        for name, build in bodies(api).items():
            add(api, name, build, "{}" if "schema" in name or "required" in name else "ok")
        for name, body, wanted in outputs(api):
            add(api, name, partial(encode, body), wanted)
    stored = {
        "300,000 parts": bodies(RESPONSES)["300,000 parts"],
        "20,000 tokens with 20 logprobs": partial(
            asking, RESPONSES, "[[say a|20000|0]]", top_logprobs=20
        ),
    }
    for field in "previous_response_id", "conversation":
        inputs |= {f"{field}: {x}": partial(continued, field, stored[x]) for x in stored}
    for (path, name), build in others().items():
        add(path, name, build, '{"key":"k"}' if "search" in name else "ok")
    for name, body, wanted in outputs(RESPONSES):
        if name in ("20,000 tokens with 20 logprobs", "200,000 tokens"):
            add(SOCKET, name, partial(encode, body), wanted)
    return inputs
