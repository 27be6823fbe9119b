"""The bad inputs. Each is within the stated limits, or nearly so, and is as costly as it can be.

An input is served with the right answer, or refused with a 4xx. Anything else is a failure.
"""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec import Raw

from benchmarks.faults.client import (
    APIS,
    CHAT,
    MESSAGES,
    RESPONSES,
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
    model = {"model": "m"}
    return {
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
        body = ask("[[say a|500000|0]]", stream=stream)
        yield f"500,000 tokens{form}", body, words("a", 500_000)
        yield f"5,000 calls{form}", ask("[[calls 5000]]", tools=tools, stream=stream), ""
        body = ask("[[argue 100000]]", tools=tools, stream=stream)
        yield f"a call of 100,000 values{form}", body, ""
    if api == CHAT:
        body = ask("[[say a|2000|0]]", n=32, top_logprobs=20, **scored)
        yield "32 choices with 20 logprobs", body, words("a", 2000)
        yield "32 choices for a million tokens", ask("word " * 200_000, n=32), "ok"
        body = ask("word " * 200_000, return_token_ids=True)
        yield "the ids of a million tokens", body, "ok"


async def send(path: str, build: Callable[[], object], wanted: str | None, client: Client) -> str:
    body = build()
    try:
        reply = await client.post(path, body)
    except Failed as error:
        if error.status >= 500:
            raise
        return str(error.status)
    if path in APIS and wanted is not None:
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
    inputs: dict[str, Input] = {"chat: 32 bodies of 31 MB": flood, "chat: abandoned": abandoned}

    def add(path: str, name: str, build: Callable[[], object], wanted: str | None) -> None:
        inputs[f"{path.strip('/').replace(CHAT, 'chat')}: {name}"] = partial(
            send, path, build, wanted
        )

    for name in RESULTS:
        source = [{"type": "mcp", "server_label": "raw", "require_approval": "never"}]
        body = partial(asking, RESPONSES, f"[[fetch {name}]]", tools=source)
        add(RESPONSES, f"an MCP result of {name}", body, "ok")
    for api in APIS:
        for name, build in bodies(api).items():
            add(api, name, build, "{}" if "schema" in name else "" if "required" in name else "ok")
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
        add(path, name, build, "ok")
    return inputs
