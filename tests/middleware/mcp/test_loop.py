import asyncio
import re

import aiohttp
import openai
import pytest
from structlog.testing import capture_logs

from proxy.testing import Reply, running_proxy, write_model
from tests.backends import test_chat as chat
from tests.backends.test_chat import upstream  # noqa: F401
from tests.harness import ASK, TIDE, call, clients, stack
from tests.mcp.servers import key, old
from tests.middleware.mcp.conversation import in_order, mcp_calls, outputs, with_tools

FEW = {"allow": ["echo", "book"]}


def named(name):
    return {"type": "function", "function": {"name": name}}


async def test_rounds_form_one_stream_and_each_extends_the_last(model, harbour):
    replies = [
        "<think>\nHm.\n</think>\n\nLooking." + call("echo", text="one").replace(": ", ":  "),
        call("echo", text="two"),
        "Done.",
    ]
    async with with_tools(model, harbour, *replies, *replies) as s:
        stream = await s.chat(stream=True, stream_options={"include_usage": True})
        chunks = [chunk async for chunk in stream]
        folded = await s.chat()
        s.worker.queue(*replies)
        summed = await s.streamed()
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len({chunk.id for chunk in chunks}) == 1
    assert [each.finish_reason for each in choices if each.finish_reason] == ["stop"]
    assert not any(each.delta.tool_calls for each in choices)

    rounds = s.worker.requests[:3]
    usage = chunks[-1].usage
    assert usage.prompt_tokens == sum(len(each.ids) for each in rounds)
    assert usage.completion_tokens == sum(len(each.output) for each in rounds)
    for earlier, later in zip(rounds, rounds[1:], strict=False):  # noqa: RUF007
        whole = earlier.ids + earlier.output
        assert later.ids[: len(whole)] == whole

    for reply in folded, summed:
        message = reply.choices[0].message
        assert (message.content, message.tool_calls) == ("Looking.\n\nDone.", None)
        assert outputs(reply) == ["one", "two"]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        (call("book", key=[7]), 'at key: [7] is not of type "string"'),
        (call("book"), '"key" is a required property'),
        (call("book", key=7).replace("7", "seven"), "not valid JSON"),
        (call("book", key=7).replace("7", ""), "not valid JSON"),
        (call("fail"), "the berth is taken"),
        (call("die", key="k"), "No tool named die"),
        (call("invented"), "No tool named invented"),
    ],
)
async def test_what_goes_wrong_goes_back_to_the_model(model, harbour, written, told):
    async with with_tools(model, harbour, written, "Sorry.", server={"deny": ["die"]}) as s:
        reply = await s.chat()
    [failed] = mcp_calls(reply)
    assert failed["is_error"] and failed["output"].startswith("Error") and told in failed["output"]
    assert told in s.worker.requests[1].text
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("Sorry.", "stop")


async def test_a_timeout_and_a_killed_server_go_back_to_the_model(model):
    servers = {"a": old(timeout=0.2, allow=["hang"]), "b": old(allow=["die"])}
    sources = [{"type": "mcp", "server_label": label} for label in servers]
    async with stack(model, call("hang") + call("die"), "Sorry.", mcp={"servers": servers}) as s:
        hung, killed = outputs(await s.chat(tools=sources))
    assert "timed out after 0.2 seconds" in hung and "was lost" in killed


async def test_calls_run_together_and_only_read_only_ones_start_early(model, harbour):
    write, read, other = key(), key(), key()
    text = call("slow_write", key=write) + call("slow_read", key=read)
    first = Reply(text + call("slow_write", key=other), hold_at=other)
    async with with_tools(model, harbour, first, "Done.") as s:
        pending = asyncio.create_task(s.chat())
        await harbour.noted(f"started {read}")
        assert not harbour.count(f"started {write}")
        first.release()
        for each in write, other:
            await harbour.noted(f"started {each}")
        for each in other, read, write:
            harbour.release(each)
        assert outputs(await pending) == [f"done {write}", f"done {read}", f"done {other}"]


@pytest.mark.parametrize("short_by", [0, 1, 5])
async def test_a_reply_cut_by_length_runs_nothing(model, harbour, short_by):
    berth = key()
    async with with_tools(model, harbour, written := call("book", key=berth)) as s:
        reply = await s.chat(max_tokens=len(s.worker.encode(written)) - short_by)
    assert (reply.choices[0].finish_reason, reply.choices[0].message.tool_calls) == ("length", None)
    assert "not run" in outputs(reply)[0] and not harbour.count(f"booked {berth}")


async def test_a_turn_that_ends_inside_a_call_runs_nothing(model, harbour):
    berth = key()
    async with with_tools(
        model, harbour, call("book", key=berth) + call("book", key="k")[:-16]
    ) as s:
        reply = await s.chat()
    assert reply.choices[0].finish_reason == "length" and not harbour.count(f"booked {berth}")


async def test_max_tokens_covers_all_rounds(model, harbour):
    async with with_tools(model, harbour, call("echo", text="x"), "a" * 200) as s:
        reply = await s.chat(max_tokens=100)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (100, "length")


@pytest.mark.parametrize(
    ("budget", "filtered"),
    [({"max_rounds": 1}, True), ({"max_calls": 1}, False), ({"max_tokens": 10}, True)],
)
async def test_at_a_limit_the_last_round_cannot_call(model, harbour, budget, filtered):
    first, second = key(), key()
    replies = [call("book", key=first), "All I know." + call("book", key=second)]
    middleware = {"tool_choice": {"enabled": filtered}}
    async with with_tools(model, harbour, *replies, loop=budget, middleware=middleware) as s:
        reply = await s.chat()
    choice = reply.choices[0]
    assert choice.message.content.startswith("All I know.")
    assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)
    assert (harbour.count(f"booked {first}"), harbour.count(f"booked {second}")) == (1, 0)
    assert s.worker.requests[0].grammar is None and s.worker.requests[1].grammar is not None


async def test_calls_beyond_the_limit_are_answered_and_not_run(model, harbour):
    written = "".join(call("echo", text=text) for text in "abc")
    async with with_tools(model, harbour, written, "Done.", loop={"max_calls": 2}) as s:
        a, b, c = outputs(await s.chat())
    assert (a, b) == ("a", "b") and "limit" in c


async def test_the_time_limit_stops_a_tool_and_still_gives_an_answer(model, harbour):
    replies = [call("slow_write", key=key()), "Too slow."]
    async with with_tools(model, harbour, *replies, loop={"max_seconds": 0.5}) as s:
        reply = await s.chat()
    assert mcp_calls(reply)[0]["is_error"] and reply.choices[0].message.content == "Too slow."


async def test_a_forced_choice_relaxes_but_allowed_tools_stays(model, harbour):
    def script(berth):
        return call("echo", text="x"), call("book", key=berth)

    free, barred = key(), key()
    only_echo = {"mode": "required", "tools": [named("echo")]}
    async with with_tools(model, harbour, *script(free), "Done.", *script(barred)) as s:
        await s.chat(tool_choice=named("echo"))
        await s.chat(
            tool_choice={"type": "allowed_tools", "allowed_tools": only_echo},
            parallel_tool_calls=False,
        )
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            await s.chat(tool_choice=named("invented"))
    forced, relaxed = s.worker.requests[:2]
    assert "book" not in forced.grammar.value and relaxed.grammar is None
    assert relaxed.text.startswith(forced.text + script(free)[0])
    assert (harbour.count(f"booked {free}"), harbour.count(f"booked {barred}")) == (1, 0)


@pytest.mark.parametrize("parallel", [True, False])
async def test_after_a_named_call_the_clients_wish_for_parallel_calls_holds(
    model, harbour, parallel
):
    replies = [call("echo", text="a"), call("echo", text="b") + call("echo", text="c"), "Done."]
    async with with_tools(model, harbour, *replies * 3, server=FEW) as s:
        await s.chat(tool_choice=named("echo"), parallel_tool_calls=parallel)
        choice = {"type": "mcp", "server_label": "harbour", "name": "echo"}
        await s.client.responses.create(
            model="m", input="Hi", tool_choice=choice, parallel_tool_calls=parallel
        )
        choice = {"type": "tool", "name": "echo", "disable_parallel_tool_use": not parallel}
        body = {"model": "m", "max_tokens": 999, "messages": ASK, "tool_choice": choice}
        async with s.http.post("/v1/messages", json=body) as reply:
            assert reply.ok, await reply.text()
    results = [each.text.count("<tool_response>") for each in s.worker.requests[2::3]]
    assert results == [2 + parallel] * 3


async def test_a_50_mb_result_is_cut_visibly_and_leaves_room_to_answer(tmp_path, harbour):
    model = write_model(tmp_path / "small", context_length=4000)
    replies = [call("echo", text="0123456789", times=5_000_000), Reply("a" * 900, per_chunk=300)]
    async with with_tools(model, harbour, *replies, server=FEW) as s:
        reply = await s.chat()
    [shown] = outputs(reply)
    assert re.search(r"\[Result cut: the first \d+ of 50000000 characters", shown)
    assert len(shown) > 500 and shown in s.worker.requests[1].text
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("a" * 900, "stop")


async def test_earlier_results_give_way_and_a_full_context_ends_in_length(tmp_path, harbour):
    model = write_model(tmp_path / "small", context_length=4000)
    large = [call("echo", text=letter, times=1500) for letter in "xy"]
    async with with_tools(model, harbour, *large, "Done.", server=FEW) as s:
        assert (await s.chat()).choices[0].message.content == "Done."
        assert s.worker.requests[2].text.count("[Result cut") == 2

        room = 4000 - len(s.worker.requests[0].ids)
        s.worker.queue(Reply("z" * (room - 900) + call("echo", text="x", times=300), per_chunk=500))
        s.worker.queue("Done.")
        assert outputs(await s.chat()) == ["x" * 300]

        s.worker.queue(Reply("z" * (room - 80) + call("echo", text="x", times=100), per_chunk=500))
        reply = await s.chat()
    assert (outputs(reply), reply.choices[0].finish_reason) == (["x" * 100], "length")


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hang_up_cancels_running_tools(model, harbour, stream):
    slow = key()
    async with with_tools(model, harbour, call("slow_write", key=slow)) as s:
        pending = asyncio.create_task(s.streamed() if stream else s.chat())
        await harbour.noted(f"started {slow}")
        pending.cancel()
        await harbour.noted(f"cancelled {slow}")
    assert len(s.worker.requests) == 1


async def test_a_failure_after_a_side_effect_is_not_retried_by_the_sdk(model, harbour):
    berth = key()

    def respond(received):
        return Reply("Half", break_at=2) if "receipt" in received.text else call("book", key=berth)

    async with with_tools(model, harbour, respond=respond) as s:
        s.client = s.client.with_options(max_retries=2)
        with pytest.raises(openai.InternalServerError):
            await s.chat()
        assert harbour.count(f"booked {berth}") == 1
        with pytest.raises(openai.APIError):
            await s.streamed()


async def test_a_shutdown_in_the_middle_of_a_tool_invites_no_retry(model, harbour):
    slow = key()
    tables = {"mcp": {"servers": {"h": harbour.table()}}, "server": {"shutdown_timeout": 0.05}}
    async with aiohttp.ClientSession() as http:
        async with stack(model, call("slow_write", key=slow), **tables) as s:
            body = {"model": "m", "messages": ASK}
            pending = asyncio.ensure_future(http.post(f"{s.url}/v1/chat/completions", json=body))
            await harbour.noted(f"started {slow}")
        async with await pending as reply:
            assert (reply.status, reply.headers["x-should-retry"]) == (503, "false")


async def test_a_round_that_breaks_runs_no_side_effect(model, harbour):
    berth = key()
    broken = Reply(call("book", key=berth) + call("echo", text="x"), break_at="echo")
    async with with_tools(model, harbour, broken) as s:
        with pytest.raises(openai.InternalServerError):
            await s.chat()
    assert not harbour.count(f"booked {berth}")


async def test_n_above_one_is_refused_only_where_tools_could_run(model, harbour):
    async with with_tools(model, harbour, respond=lambda _: "Hi.") as s:
        with pytest.raises(openai.BadRequestError) as refusal:
            await s.chat(n=2)
        assert refusal.value.param == "n"
        assert len((await s.chat(n=2, tool_choice="none")).choices) == 2
        with pytest.raises(openai.BadRequestError, match="Known labels: harbour"):
            await s.chat(tools=[{"type": "mcp", "server_label": "port"}], stream=True)


async def test_a_server_that_is_down_is_a_warning_unless_a_call_is_forced(model):
    async with stack(model, "Hi.", mcp={"servers": {"old": old("broken")}}) as s:
        create = s.client.chat.completions.with_raw_response.create
        raw = await create(model="m", messages=[{"role": "user", "content": "Hi"}], tools=[TIDE])
        assert "MCP server old is unavailable" in raw.headers["x-proxy-warning"]
        with pytest.raises(openai.InternalServerError, match="old is unavailable"):
            await s.chat(tool_choice="required")


async def test_a_prefill_stays_one_message_with_its_continuation(model, harbour):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Let me"}]
    extra = {"continue_final_message": True, "add_generation_prompt": False}
    async with with_tools(model, harbour, " look." + call("echo", text="x"), "Done.") as s:
        await s.chat(messages, extra_body=extra, tool_choice=named("echo"))
    assert in_order(s.worker.requests[1].text, "Let me look.", '{"text": "x"}')


async def test_each_call_leaves_one_audit_line_without_its_content(model, harbour):
    written = call("echo", text="private") + call("book", key=["private"])
    async with with_tools(model, harbour, written, "Done.") as s:
        with capture_logs() as lines:
            await s.chat()
        metrics = await (await s.http.get("/metrics")).text()
    audit = {line["tool"]: line["outcome"] for line in lines if line["event"] == "mcp tool call"}
    assert audit == {"echo": "ok", "book": "invalid_arguments"} and "private" not in str(lines)
    assert 'proxy_mcp_tool_calls_total{outcome="ok",server="harbour",tool="echo"}' in metrics


@pytest.mark.parametrize("arguments", ['{"text": x}}', '{"text": ["x"'])
async def test_the_model_is_told_of_a_malformed_call_and_may_mend_it(model, harbour, arguments):
    broken = '<tool_call>\n{"name": "echo", "arguments": ' + arguments + "</tool_call>"
    async with with_tools(model, harbour, broken, call("echo", text="x"), "Done.") as s:
        reply = await s.chat()
    assert "The arguments are invalid" in s.worker.requests[1].text
    assert (outputs(reply)[-1], reply.choices[0].finish_reason) == ("x", "stop")


async def test_120_loops_at_once_keep_their_results_apart(model, harbour):
    """More than the 100 connections that an HTTP client allows by default."""

    def respond(received):
        token = re.search(r"ticket-\d+", received.text)[0]
        if results := re.findall(r"<tool_response>\s*(ticket\S+|receipt \S+)", received.text):
            if len(results) == 2:
                return Reply(" ".join(results), per_chunk=100)
            return Reply(call("book", key=token), per_chunk=100)
        return Reply(call("echo", text=token), per_chunk=100)

    async def ask(s, number):
        messages = [{"role": "user", "content": f"ticket-{number}"}]
        return await (s.streamed if number % 2 else s.chat)(messages)

    server = FEW | {"transport": "sse"}
    async with with_tools(model, harbour, respond=respond, server=server) as s:
        replies = await asyncio.gather(*(ask(s, number) for number in range(120)))
    for number, reply in enumerate(replies):
        assert reply.choices[0].message.content == f"ticket-{number} receipt ticket-{number}"
        assert outputs(reply) == [f"ticket-{number}", f"receipt ticket-{number}"]


async def test_a_stream_is_kept_alive_while_a_tool_runs(model, harbour):
    slow = key()
    tables = {"mcp": {"servers": {"h": harbour.table()}}, "server": {"keep_alive_interval": 0.05}}
    async with stack(model, call("slow_write", key=slow), "Done.", **tables) as s:
        body = {"model": "m", "messages": ASK, "stream": True}
        async with s.http.post("/v1/chat/completions", json=body) as reply:
            await reply.content.readuntil(b"mcp_calls")
            await reply.content.readuntil(b": keep-alive")
            harbour.release(slow)
            assert f"done {slow}" in await reply.text()


async def test_a_chat_upstream_gets_the_loop_and_its_overflow_cuts_the_result(harbour, upstream):  # noqa: F811
    arguments = '{"text": "x", "times": 3000}'
    upstream.replies = [
        [chat.call(0, "echo", arguments, "call_0"), *chat.ending("tool_calls")],
        (400, "This model's maximum context length is 2048 tokens."),
        [chat.delta(content="Done."), *chat.ending()],
    ]
    entry = {"name": "m", "workers": [upstream.url], "protocol": "chat"}
    settings = {"models": [entry], "mcp": {"servers": {"h": harbour.table()}}}
    async with running_proxy(settings) as url, clients(url, None) as s:
        reply = await s.chat()
    _, asked, answer = upstream.bodies[-1]["messages"]
    assert asked["tool_calls"][0]["id"] == answer["tool_call_id"]
    assert [answer["content"]] == outputs(reply) and "first 2000 of 3000" in answer["content"]
    assert reply.choices[0].message.content == "Done."


async def test_a_chat_upstream_is_held_to_the_server_that_is_forced(harbour, upstream):  # noqa: F811
    upstream.replies = [
        [chat.call(0, "echo", '{"text": "x"}', "call_0"), *chat.ending("tool_calls")],
        [chat.delta(content="Done."), *chat.ending()],
    ]
    entry = {"name": "m", "workers": [upstream.url], "protocol": "chat"}
    settings = {"models": [entry], "mcp": {"servers": {"h": harbour.table(**FEW)}}}
    async with running_proxy(settings) as url, clients(url, None) as s:
        await s.client.responses.create(
            model="m",
            input="Hi",
            tools=[{"type": "function", **TIDE["function"]}],
            tool_choice={"type": "mcp", "server_label": "h"},
        )
    offered = [[tool["function"]["name"] for tool in body["tools"]] for body in upstream.bodies]
    assert offered == [["book", "echo"], ["get_tide", "book", "echo"]]
    assert [body.get("tool_choice") for body in upstream.bodies] == ["required", None]
