"""Between requests a prompt only grows, on each API, and a miss says why."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import date

import pytest

from proxy.prompt import frame
from proxy.testing import Reply, write_model
from proxy.testing.model import TEMPLATE
from tests.api.rig import CITY, rigged, think, user
from tests.harness import TIDE, WIND, stack
from tests.telemetry.test_metrics import scrape, value

FORGETFUL = (
    "{%- set asked = namespace(at=0) -%}{%- for m in messages if m.role != 'system' -%}"
    "{%- if m.role == 'user' -%}{%- set asked.at = loop.index -%}{%- endif -%}{%- endfor -%}"
) + TEMPLATE.replace(
    "if message.reasoning_content", "if message.reasoning_content and loop.index > asked.at"
)
"""Like Qwen3's, it drops the thoughts before the user's last message."""
ODD_CALL = '<tool_call>{"name":"get_tide","arguments":{"port":"Cork","day":1.0}}</tool_call>'
CALLING, ANSWERING = think("Qlook") + "So. " + ODD_CALL, think("Qsay") + "At noon."
SYSTEM = {"role": "system", "content": "Be brief."}


def seen(received):
    return received.ids + received.output


def grew(worker):
    """Whether the last prompt starts with all that the worker saw and wrote before."""
    earlier, later = worker.requests[-2:]
    return later.ids[: len(seen(earlier))] == seen(earlier)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    dated = FORGETFUL + "{# strftime_now #}"
    return write_model(tmp_path_factory.mktemp("model"), template=dated)


def sent_back(completion, **changes):
    """As most clients do: without the thought, and with the JSON written anew."""
    message = completion.choices[0].message
    back = {"role": "assistant", "content": message.content.strip()}
    if not message.tool_calls:
        return [back | changes]
    (made,) = message.tool_calls
    function = {"name": "get_tide", "arguments": '{"day": 1, "port": "Cork"}'}
    back["tool_calls"] = [{"id": made.id, "type": "function", "function": function}]
    return [back | changes, {"role": "tool", "tool_call_id": made.id, "content": "12:00"}]


@asynccontextmanager
async def missing(proxy, cause):
    """The block has this one miss, or none."""

    async def counts():
        page = await scrape(proxy)
        return [value(page, "proxy_prompt_misses_total", **x) for x in ({}, {"cause": cause})]

    before = await counts()
    yield
    assert await counts() == [count + bool(cause) for count in before]


async def test_a_tool_loop_grows_until_the_template_drops_the_thoughts(model):
    async with stack(model, CALLING, CALLING, ANSWERING, "Hi.", "Bye.") as proxy:
        history = [SYSTEM, user("When?")]
        history += sent_back(await proxy.chat(history, tools=[TIDE]))
        before = value(await scrape(proxy), "proxy_prompt_reused_tokens_total")
        async with missing(proxy, None):
            for ask in proxy.streamed, proxy.chat:
                history += sent_back(await ask(history, tools=[TIDE]))
                assert grew(proxy.worker)
        reused = value(await scrape(proxy), "proxy_prompt_reused_tokens_total") - before
        assert reused == sum(len(seen(each)) for each in proxy.worker.requests[:2])
        async with missing(proxy, "dropped_thoughts"):
            history += (
                user("Thanks."),
                *sent_back(await proxy.chat([*history, user("Thanks.")], tools=[TIDE])),
            )
        assert "Qlook" not in proxy.worker.requests[-1].text
        async with missing(proxy, None):  # With no thought to drop, it grows past the user too.
            await proxy.chat([*history, user("Bye.")], tools=[TIDE])
        assert grew(proxy.worker)


async def test_a_models_setting_keeps_thoughts_even_after_a_miss(model):
    async with stack(
        model, ANSWERING, "Hi.", "Hi.", model_settings={"keep_thoughts": True}
    ) as proxy:
        history = [user("When?")]
        history += *sent_back(await proxy.chat(history)), user("Thanks.")
        await proxy.chat(history)
        assert grew(proxy.worker)
        async with missing(proxy, "tools"):
            await proxy.chat(history, tools=[TIDE])
        assert ANSWERING in proxy.worker.requests[-1].text


def edited_call(history):
    history[2]["tool_calls"][0]["function"]["arguments"] = '{"day": 1, "port": "Qedit"}'


EDITS = {
    "system": ("system", lambda history: history[0].update(content="Qedit")),
    "question": ("edited_item", lambda history: history[1].update(content="Qedit")),
    "text": ("edited_item", lambda history: history[2].update(content="Qedit")),
    "thought": ("edited_item", lambda history: history[2].update(reasoning_content="Qedit")),
    "call": ("edited_item", edited_call),
}


async def test_any_edit_is_honoured_and_named(model, monkeypatch):
    async with stack(model, CALLING, respond=lambda _: Reply("No.", per_chunk=9)) as proxy:
        history = [SYSTEM, user("When?")]
        history += sent_back(await proxy.chat(history, tools=[TIDE]))

        async def ask(cause, messages=history, **options):
            async with missing(proxy, cause):
                await proxy.chat(messages, **{"tools": [TIDE]} | options)
            assert (ODD_CALL in proxy.worker.requests[-1].text) == (cause is None)
            return proxy.worker.requests[-1].text

        for cause, edit in EDITS.values():
            edit(copy := json.loads(json.dumps(history)))
            assert "Qedit" in await ask(cause, copy)
        assert "get_wind" in await ask("tools", tools=[TIDE, WIND])
        await ask("arguments", reasoning_effort="none")
        described = {"name": "a", "schema": CITY | {"description": "Qedit"}}
        assert "Qedit" in await ask(
            "schema", response_format={"type": "json_schema", "json_schema": described}
        )
        assert "Qlook" not in await ask(
            "unknown_reply", extra_headers={"authorization": "Bearer b"}
        )
        await ask(None)
        monkeypatch.setattr(frame, "date", type("Tomorrow", (), {"today": lambda: date.max}))
        await ask("date")


async def test_an_edit_is_a_miss_only_from_there_on(model):
    async with stack(model, CALLING, CALLING, "Noon.") as proxy:
        history = [user("When?")]
        history += sent_back(await proxy.chat(history, tools=[TIDE]))
        history += sent_back(await proxy.chat(history, tools=[TIDE]), content="Qedit")
        await proxy.chat(history, tools=[TIDE])
    _, second, third = proxy.worker.requests
    assert third.ids[: len(second.ids)] == second.ids
    assert (third.text.count(ODD_CALL), third.text.count("Qedit")) == (1, 1)


async def test_conversations_that_begin_alike_keep_their_own_thoughts(model):
    replies = [think(word) + "Hello." for word in ("Qfirst", "Qsecond")]
    settings = {"keep_thoughts": True}
    async with stack(model, *replies, "So.", "So.", model_settings=settings) as proxy:
        for word, reply in [
            (word, await proxy.chat([user("Hi")])) for word in ("Qfirst", "Qsecond")
        ]:
            async with missing(proxy, None):
                await proxy.chat([user("Hi"), *sent_back(reply, reasoning_content=word), user("?")])
            assert proxy.worker.requests[-1].text.count("<think>\n" + word) == 1


@pytest.mark.parametrize("megabytes", [0, 1])
async def test_what_does_not_fit_is_forgotten_and_rendered_afresh(tmp_path, megabytes):
    model = write_model(tmp_path, context_length=1 << 20)
    async with stack(
        model,
        respond=lambda _: Reply(CALLING, per_chunk=99),
        model_settings={"reply_cache_mb": megabytes},
    ) as proxy:
        history = [user("When?")]
        history += sent_back(await proxy.chat(history, tools=[TIDE]))
        for n in range(4):
            await proxy.chat([user(f"{n}" * 60_000)])
        await proxy.chat(history, tools=[TIDE])
    assert '{"day": 1, "port": "Cork"}' in proxy.worker.requests[-1].text


async def test_short_exchanges_that_are_never_continued_push_nothing_else_out(model):
    def respond(received):
        plain = "Never." if "Once" in received.text else "At noon."
        return Reply(CALLING if "Qcall" in received.text else plain, per_chunk=99)

    async with stack(model, respond=respond, model_settings={"reply_cache_mb": 1}) as proxy:

        async def after(*history):
            return [*history, *sent_back(await proxy.chat(list(history))), user("And?")]

        called, left = await after(user("Qcall")), await after(user("Once"))
        continued = await after(*await after(user("Twice")))
        for batch in range(8):  # Kept like the others, these would take over 1 MB.
            await asyncio.gather(
                *(proxy.chat([user(f"{batch} {n} {'ab' * 200}")]) for n in range(40))
            )
        async with missing(proxy, None):
            await proxy.chat(called[:-1])
            await proxy.chat(continued)
        async with missing(proxy, "unknown_reply"):
            await proxy.chat(left)


async def test_a_forgotten_short_exchange_does_not_bring_back_an_older_thought(model):
    replies = iter([think("Qold") + "Yes.", "Yes."])

    def respond(_):
        return Reply(next(replies, "No."), per_chunk=99)

    settings = {"reply_cache_mb": 1, "keep_thoughts": True}
    async with stack(model, respond=respond, model_settings=settings) as proxy:
        await proxy.chat([user("Now?")])
        plain = await proxy.chat([user("Now?")])
        await asyncio.gather(*(proxy.chat([user(f"{n} {'ab' * 300}")]) for n in range(40)))
        await proxy.chat([user("Now?"), *sent_back(plain), user("Why?")])
    assert "Qold" not in proxy.worker.requests[-1].text


async def test_a_reply_that_was_cut_off_is_rendered_by_the_template(model):
    async with stack(model, "At noon.", "So.") as proxy:
        cut = await proxy.chat([user("When?")], max_tokens=4)
        await proxy.chat([user("When?"), *sent_back(cut), user("Go on.")])
    assert "At n<|im_end|>" in proxy.worker.requests[-1].text


async def test_responses_and_messages_grow_and_keep_thoughts_when_asked(tmp_path):
    template = tmp_path / "forgetful.jinja"
    template.write_text(FORGETFUL)
    async with rigged(tmp_path, model={"chat_template": str(template)}) as rig:
        tools = [{"type": "function", **TIDE["function"]}]
        body = {"tools": tools, "store": False, "reasoning": {"context": "all_turns"}}
        history = [user("When?")]
        for reply, more in [(CALLING, None), (ANSWERING, "Thanks."), ("Bye.", "")]:
            response = await rig.stream(reply, input=history, **body)
            assert len(history) == 1 or grew(rig.worker)
            history += [x.to_dict() for x in response.output if x.type != "reasoning"]
            answer = {
                "type": "function_call_output",
                "call_id": history[-1].get("call_id"),
                "output": "12",
            }
            history.append(user(more) if more else answer)

        tools = [{"name": "get_tide", "input_schema": TIDE["function"]["parameters"]}]
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        body = {"model": "m", "max_tokens": 999, "tools": tools, "context_management": edits}
        history = [user("When then?")]
        for reply, more in [(CALLING, None), (ANSWERING, "Thanks."), ("Bye.", "")]:
            rig.worker.queue(reply)
            raw = await rig.anthropic.beta.messages.with_raw_response.create(
                messages=history, **body
            )
            assert "x-proxy-warning" not in raw.headers
            assert len(history) == 1 or grew(rig.worker)
            blocks = raw.http_response.json()["content"]
            result = {"type": "tool_result", "tool_use_id": blocks[-1].get("id"), "content": "12"}
            history += {"role": "assistant", "content": blocks}, user(more or [result])
