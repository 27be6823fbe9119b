"""A chat upstream behind the whole proxy."""

import asyncio
import json
from contextlib import asynccontextmanager

import openai
import pytest
from aiohttp import web

from proxy.config.models import ModelSettings
from proxy.testing import running_proxy
from proxy.workers import Pool
from tests.workers.pool.rig import until

HI = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in "fg"]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
DONE = "[DONE]"
HOLD = object()


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def call(index=None, name=None, arguments=None, id=None):
    return delta(
        tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]
    )


def ending(reason="stop"):
    return [delta(reason), DONE]


def line(content="", done=None, **message):
    """One line of a reply from Ollama's own API."""
    counts = {"done_reason": done, "prompt_eval_count": 24, "eval_count": 3} if done else {}
    return {"message": {"content": content, **message}, "done": bool(done), **counts}


class Upstream:
    """Each reply is a list of events to stream, a document, or a status and a message to refuse
    with. With a `version`, it is Ollama."""

    def __init__(self):
        self.models = [{"id": "theirs", "owned_by": "library"}]
        self.replies, self.bodies, self.headers, self.paths = [], [], [], []
        self.active = 0
        self.version, self.thinks = None, False

    async def tell_version(self, _):
        if self.version is None:
            raise web.HTTPNotFound
        return web.json_response({"version": self.version})

    async def list_models(self, _):
        if self.models is None:
            raise web.HTTPNotFound
        return web.json_response({"object": "list", "data": self.models})

    async def answer(self, request):
        self.bodies.append(await request.json())
        self.headers.append(request.headers)
        self.paths.append(request.path)
        native = request.path.startswith("/api/")
        if self.bodies[-1].get("think") is True and not self.thinks:
            return web.json_response({"error": '"theirs" does not support thinking'}, status=400)
        usual = [line("{}"), line(done="stop")] if native else [delta(content="{}"), *ending()]
        reply = self.replies.pop(0) if self.replies else usual
        if isinstance(reply, tuple):
            error = reply[1] if native else {"message": reply[1]}
            return web.json_response({"error": error}, status=reply[0])
        if isinstance(reply, dict):
            return web.json_response(reply)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        self.active += 1
        try:
            for event in reply:
                if event is HOLD:
                    await asyncio.Event().wait()
                text = event if isinstance(event, str) else json.dumps(event)
                await response.write((f"{text}\n" if native else f"data: {text}\n\n").encode())
        finally:
            self.active -= 1
        return response


@pytest.fixture
async def upstream():
    made, app = Upstream(), web.Application()
    app.router.add_get("/v1/models", made.list_models)
    app.router.add_get("/api/version", made.tell_version)
    app.router.add_post("/v1/{_:(chat/)?completions}", made.answer)
    app.router.add_post("/api/{_:chat|generate}", made.answer)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    made.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    yield made
    await runner.cleanup()


@asynccontextmanager
async def proxy(upstream, off=(), **options):
    model = {"name": "m", "workers": [upstream.url], "protocol": "chat"} | options
    middleware = {name: {"enabled": False} for name in off}
    async with (
        running_proxy({"models": [model], "middleware": middleware}) as url,
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="client-key", max_retries=0) as client,
    ):
        yield client


@pytest.fixture
async def client(upstream):
    async with proxy(upstream) as made:
        yield made


async def ask(client, messages=HI, **options):
    return await client.chat.completions.create(model="m", messages=messages, **options)


def calls(reply):
    return [(c.function.name, c.function.arguments) for c in reply.choices[0].message.tool_calls]


async def test_a_plain_request_carries_nothing_more(upstream, client):
    await ask(client)
    assert upstream.bodies == [
        {
            "model": "theirs",
            "messages": HI,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ]
    assert "authorization" not in upstream.headers[0]


async def test_a_rich_request_arrives_as_it_was_sent(upstream, client):
    made = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    texts = [{"type": "text", "text": text} for text in ("Before", "after")]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "name": "ann", "content": [IMAGE, texts[0], IMAGE, texts[1]]},
        {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
    ]
    schema = {"name": "sum", "description": "A sum.", "schema": PARAMETERS, "strict": True}
    fields = {
        "messages": messages,
        "tools": TOOLS,
        "parallel_tool_calls": False,
        "response_format": {"type": "json_schema", "json_schema": schema},
        "max_tokens": 9,
        "temperature": 0,
        "top_k": 5,
        "seed": 0,
        "stop": ["END"],
        "logit_bias": {"5": -1},
        "logprobs": True,
        "top_logprobs": 2,
        "reasoning_effort": "low",
        "chat_template_kwargs": {"x": 1},
        "mirostat": 2,
    }
    await ask(client, extra_body=fields)
    assert {name: upstream.bodies[0].get(name) for name in fields} == fields


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "g"}}])
async def test_a_forced_choice_is_passed_on(upstream, client, choice):
    upstream.replies.append([call(0, "g", "{}"), *ending()])
    await ask(client, tools=TOOLS, tool_choice=choice)
    assert upstream.bodies[0]["tool_choice"] == choice


async def test_broken_arguments_in_the_history_do_not_end_the_conversation(upstream, client):
    broken = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a'}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "bad"}
    await ask(client, [*HI, {"role": "assistant", "tool_calls": [broken]}, result])
    sent = upstream.bodies[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]
    assert json.loads(sent) == {"unparsed_arguments": '{"a'}


async def test_an_engine_gets_the_thinking_switch_and_a_prefill(upstream):
    upstream.models = [{"id": "other"}, {"id": "m", "owned_by": "vllm"}]
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    async with proxy(upstream, sampling={"top_p": 0.5}) as client:
        await ask(
            client, messages, reasoning_effort="none", extra_body={"continue_final_message": True}
        )
    [body] = upstream.bodies
    assert body["chat_template_kwargs"]["enable_thinking"] is False
    assert (body["model"], body["top_p"], body["messages"]) == ("m", 0.5, messages)
    assert (body["continue_final_message"], body["add_generation_prompt"]) == (True, False)


async def test_an_upstream_need_not_list_its_models(upstream):
    upstream.models = None
    async with proxy(upstream, served_name="big") as client:
        await ask(client)
    assert upstream.bodies[0]["model"] == "big"


@pytest.mark.parametrize(
    "thought",
    [
        {"reasoning": "Hm."},
        {"reasoning_content": "Hm."},
        {"reasoning": "Hm.", "reasoning_content": "Hm.", "content": ""},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
async def test_thought_text_logprobs_and_usage(upstream, client, thought):
    text = delta(content="Hi")
    token = {"token": "Hi", "logprob": -0.25, "bytes": [72, 105]}
    text["choices"][0]["logprobs"] = {"content": [token | {"top_logprobs": [token]}]}
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 8},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    counts = {"choices": [], "usage": usage}
    upstream.replies.append(
        [delta(role="assistant"), delta(**thought), text, delta("stop"), counts, DONE]
    )
    reply = await ask(client, logprobs=True, top_logprobs=1)
    choice = reply.choices[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Hi")
    assert choice.logprobs.content[0].top_logprobs[0].model_dump() == token
    assert reply.usage.total_tokens == 13
    assert reply.usage.prompt_tokens_details.cached_tokens == 8
    assert reply.usage.completion_tokens_details.reasoning_tokens == 3


A, B = '{"a":1}', '{"a":2}'
SHAPES = {
    "in order": [
        call(0, "f", "", "c1"),
        call(0, None, A),
        call(1, "g", "", "c2"),
        call(1, None, B),
    ],
    "interleaved": [
        *(call(0, "f", A[:3], "c1"), call(1, "g", B[:3], "c2")),
        *(call(1, None, B[3:]), call(0, None, A[3:])),
    ],
    "one index": [call(0, "f", A, "c1"), call(0, "g", B, "c2")],
    "one index and no ids": [call(0, "f", A), call(0, "g", B)],
    "one id": [call(0, "f", A, "c1"), call(1, "g", B, "c1")],
    "no index": [call(None, "f", A[:3], "c1"), call(None, None, A[3:]), call(None, "g", B, "c2")],
    "nothing but names": [call(None, "f", A), call(None, "g", B)],
    "objects": [call(0, "f", {"a": 1}), call(1, "g", {"a": 2})],
    "repeated names": [call(0, "f", A[:3], "c1"), call(0, "f", A[3:], "c1"), call(1, "g", B, "c2")],
    "text inside": [call(0, "f", A[:3]), delta(content="x"), call(0, None, A[3:]), call(1, "g", B)],
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_calls_come_out_one_after_another(upstream, client, shape):
    # Ollama has said `stop` after a call.
    upstream.replies.append([*SHAPES[shape], *ending("stop")])
    stream = await ask(client, tools=TOOLS, stream=True)
    choices = [choice async for chunk in stream for choice in chunk.choices]
    parts = [part for choice in choices for part in choice.delta.tool_calls or ()]
    assert [part.index for part in parts] == sorted(part.index for part in parts)
    assert [part.function.name for part in parts if part.id] == ["f", "g"]
    assert len({part.id for part in parts if part.id}) == 2
    assert ["".join(p.function.arguments for p in parts if p.index == n) for n in (0, 1)] == [A, B]
    assert choices[-1].finish_reason == "tool_calls"


async def test_a_call_without_arguments_gets_an_empty_object(upstream, client):
    upstream.replies.append([call(0, "f", "", "c1"), call(1, "g", A, "c2"), *ending("tool_calls")])
    assert calls(await ask(client, tools=TOOLS)) == [("f", "{}"), ("g", A)]


async def test_a_cut_call_is_not_closed(upstream, client):
    upstream.replies.append([call(0, "f", '{"a":', "c1"), *ending("length")])
    reply = await ask(client, tools=TOOLS)
    assert (calls(reply), reply.choices[0].finish_reason) == ([("f", '{"a":')], "length")


async def test_a_malformed_call_is_passed_on_as_finished(upstream, client):
    upstream.replies.append([call(0, "f", '{"a":', "c1"), *ending("tool_calls")])
    reply = await ask(client, tools=TOOLS)
    assert (calls(reply), reply.choices[0].finish_reason) == ([("f", '{"a":')], "tool_calls")


RENDERED = '<tool_call>\n{"name": "f", "arguments": {"a":1}}\n</tool_call>'


async def test_an_excluded_call_becomes_text(upstream, client):
    upstream.replies.append([call(0, "f", A, "c1"), *ending("tool_calls")])
    choice = (await ask(client, tools=TOOLS, tool_choice="none")).choices[0]
    assert (choice.message.content, choice.message.tool_calls) == (RENDERED, None)
    assert "tools" not in upstream.bodies[0]


async def test_with_the_toggles_off_thoughts_and_calls_are_content(upstream):
    upstream.replies.append([delta(reasoning="Hm."), call(0, "f", A, "c1"), *ending("tool_calls")])
    async with proxy(upstream, off=("reasoning", "tool_calls", "constraints")) as client:
        reply = await ask(client, tools=TOOLS, response_format={"type": "json_object"})
    assert reply.choices[0].message.content == "<think>Hm.</think>" + RENDERED
    assert reply.choices[0].finish_reason == "stop"
    assert "response_format" not in upstream.bodies[0]


async def test_our_parsers_read_what_the_upstream_leaves_in_content(upstream):
    text = "<think>Hm.</think>" + RENDERED
    upstream.replies.append([*(delta(content=letter) for letter in text), *ending()])
    async with proxy(upstream, tool_format="qwen", reasoning_format="qwen3") as client:
        reply = await ask(client, tools=TOOLS)
    assert (reply.choices[0].message.reasoning_content, calls(reply)) == ("Hm.", [("f", A)])


@pytest.mark.parametrize(
    "rest",
    [
        [],
        [DONE],
        [{"error": {"message": "out of memory", "code": 500}}, *ending()],
        [{"error": "out of memory"}, DONE],
        [{"object": "error", "message": "out of memory"}, DONE],
        ["{not json", *ending()],
        [{"choices": 3}, *ending()],
        [call(0, None, A), *ending()],
        ending("abort"),
    ],
    ids=range(9),
)
async def test_a_broken_stream_is_never_a_normal_finish(upstream, client, rest):
    upstream.replies.append([delta(content="Hi"), *rest])
    with pytest.raises(openai.APIStatusError) as caught:
        await ask(client)
    assert caught.value.status_code == 502


async def test_a_role_alone_is_no_output_so_the_round_can_move(upstream):
    upstream.replies.append([delta(role="assistant", content=""), {"error": "no memory"}, DONE])
    urls = [upstream.url, upstream.url.replace("127.0.0.1", "localhost")]
    async with proxy(upstream, workers=urls) as client:
        # The proxy is ready with one worker up, and the retry needs both.
        while len({headers["host"] for headers in upstream.headers}) < 2:
            upstream.replies.insert(0, [delta(content="ok"), *ending()])
            await ask(client, [{"role": "user", "content": str(len(upstream.bodies))}])
        assert (await ask(client)).choices[0].message.content == "{}"
    assert not upstream.replies


async def test_a_hang_up_closes_the_upstreams_connection(upstream, client):
    upstream.replies.append([delta(content="Hi"), HOLD])
    async with await ask(client, stream=True) as stream:
        await anext(stream)
        assert upstream.active == 1
    await until(lambda: upstream.active == 0)


async def test_a_full_pool_answers_429_with_retry_after(upstream):
    upstream.replies.append([delta(content="Hi"), HOLD])
    pool = {"max_active": 1, "max_queued": 0}
    async with proxy(upstream, pool=pool) as client, await ask(client, stream=True):
        with pytest.raises(openai.RateLimitError) as caught:
            await ask(client, stream=True)
    assert int(caught.value.response.headers["retry-after"]) > 0


async def test_an_overlong_prompt_has_its_code(upstream, client):
    upstream.replies.append((400, "This model's maximum context length is 8 tokens."))
    with pytest.raises(openai.BadRequestError) as caught:
        await ask(client)
    assert caught.value.code == "context_length_exceeded"


async def test_the_length_takes_the_name_that_the_upstream_wants(upstream, client):
    upstream.replies.append(
        (400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    )
    for _ in range(2):
        await ask(client, max_tokens=5)
    assert [body.get("max_completion_tokens") for body in upstream.bodies] == [None, 5, 5]


async def test_a_length_that_the_client_did_not_choose_gives_way(upstream):
    upstream.replies.append((400, "'max_tokens' is too large: 9000."))
    async with proxy(upstream, sampling={"max_tokens": 9000}) as client:
        await ask(client)
    assert [body.get("max_tokens") for body in upstream.bodies] == [9000, None]


@pytest.mark.filterwarnings("ignore:deprecated")
async def test_a_completion_goes_to_the_upstreams_own_route_or_is_refused(upstream, client):
    odds = {"tokens": [" b"], "token_logprobs": [-1], "top_logprobs": [{" b": -1}]}
    choice = {"text": " b", "logprobs": odds, "finish_reason": "length"}
    upstream.replies += [[{"choices": [choice]}, DONE], (404, "Not Found")]
    [reply] = (await client.completions.create(model="m", prompt="a", logprobs=1)).choices
    assert (reply.text, reply.finish_reason, reply.logprobs.token_logprobs) == (
        " b",
        "length",
        [-1],
    )
    assert upstream.bodies[0]["prompt"] == "a"
    with pytest.raises(openai.BadRequestError, match="does not serve /v1/completions"):
        await client.completions.create(model="m", prompt="a")


async def test_workers_of_two_kinds_are_reported_and_not_mixed(upstream, one):
    pool = Pool(ModelSettings(name="m", workers=[upstream.url, one.url]))
    pool.start()
    try:
        [error] = [status.error for status in await pool.status() if status.error]
    finally:
        await pool.aclose()
    assert "cannot share a model" in error
