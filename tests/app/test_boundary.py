"""What holds around a plugin, whatever it does."""

import asyncio
from dataclasses import replace

import pytest

from proxy import Choice, Finish, InvalidRequest, Stream, TextDelta
from proxy.testing import Reply
from tests.harness import ASK, call, stack
from tests.mcp.servers import harbour  # noqa: F401
from tests.middleware.mcp.conversation import with_tools

seen = []


def plugin(name, before="mcp"):
    return [{"use": f"{__name__}:{name}", "before": before}]


async def shouted(stream):
    async for events in stream:
        await asyncio.sleep(0)
        yield [TextDelta(e.text.upper()) if type(e) is TextDelta else e for e in events]


async def wraps(request, call_next):
    stream = await call_next(request)
    return stream.wrap(shouted(stream))


async def rebuilds(request, call_next):
    stream = await call_next(request)
    rebuilt = Stream(shouted(stream)).on_close(stream.aclose)
    rebuilt.warnings.append("its own")
    return rebuilt


async def defers(request, call_next):
    async def batches():
        async with await call_next(request) as stream:
            async for events in shouted(stream):
                yield events

    return Stream(batches())


async def warnings_of(proxy, model="m", **options):
    create = proxy.client.chat.completions.with_raw_response.create
    raw = await create(model=model, messages=ASK, **options)
    text = raw.http_response.json()["choices"][0]["message"]["content"]
    return text, raw.headers.get_list("x-proxy-warning")


@pytest.mark.parametrize("name", ["wraps", "rebuilds", "defers"])
async def test_a_new_stream_keeps_the_warnings_from_below(model, name):
    async with stack(model, "Noon.", plugins=plugin(name)) as proxy:
        text, warnings = await warnings_of(proxy, extra_body={"colour": "red"})
    assert text == "NOON."
    assert warnings == ["unknown fields were ignored: colour"] + ["its own"] * (name == "rebuilds")


async def abandons(request, call_next):
    stream = await call_next(request)
    await stream.wrap(shouted(stream)).aclose()
    raise InvalidRequest("On second thoughts, no.")


async def test_closing_a_wrapped_stream_unread_frees_the_worker(model):
    async with stack(model, Reply("Noon.", hold_at=2), plugins=plugin("abandons")) as proxy:
        async with proxy.http.post("/v1/chat/completions", json={"model": "m", "messages": ASK}):
            await proxy.worker.requests[0].ended.wait()
    assert proxy.worker.requests[0].cancelled


async def chooses(request, call_next):
    seen.append(request.model)
    stream = await call_next(replace(request, model="m" if request.model == "auto" else "other"))
    return stream.on_finish(lambda finish: seen.append(type(finish))).pipe(Indexes())


class Indexes:
    def feed(self, events):
        seen.extend(event.index for event in events if type(event) is Choice)
        return events

    def finish(self):
        return []


async def test_routing_chooses_the_model_once_for_all_of_a_requests_choices(model):
    seen.clear()
    async with stack(model, respond=lambda _: "Hi", plugins=plugin("chooses", "routing")) as proxy:
        assert await warnings_of(proxy, "auto", n=3) == ("Hi", [])
        assert (seen.count("auto"), seen.count(Finish)) == (1, 3)
        assert {each for each in seen if type(each) is int} == {0, 1, 2}
        batch = await proxy.client.completions.create(
            model="auto", prompt=["a", "b"], n=2, echo=True
        )
    assert [choice.text for choice in batch.choices] == ["aHi", "aHi", "bHi", "bHi"]


@pytest.mark.parametrize("before", ["mcp", "tool_choice", "prompt", "constraints", "workers"])
async def test_a_change_of_model_below_routing_is_a_warning(model, before):
    async with stack(model, "Hi", plugins=plugin("chooses", before)) as proxy:
        text, [warning] = await warnings_of(proxy)
    assert text == "Hi" and "chooses" in warning and 'before = "routing"' in warning


async def watches_rounds(request, call_next):
    round = request.round
    old = request.resumed, request.previous, request.tool_choice.narrow, request.sampling.reserve
    assert old == (round.resumed, round.previous, round.narrow, round.reserve)
    seen.append((round.index, round.resumed, bool(round.previous), round.narrow, round.reserve))
    stream = await call_next(replace(request, previous=None))
    stream.warnings.append(f"round {round.index}")
    return stream


async def test_the_older_names_of_a_rounds_fields_are_read_and_written(model, harbour):  # noqa: F811
    seen.clear()
    # Extending the round would keep these spaces, which a fresh render leaves out.
    written = call("echo", text="x" * 300).replace('"text": ', '"text":   ')
    named = {"type": "function", "function": {"name": "echo"}}
    plugins = plugin("watches_rounds", "tool_choice")
    async with with_tools(model, harbour, written, "Done.", plugins=plugins) as proxy:
        assert await warnings_of(proxy, tool_choice=named) == ("Done.", ["round 0", "round 1"])
    assert seen == [(0, False, False, False, 0), (1, True, True, True, 300)]
    assert '"text":   ' not in proxy.worker.requests[1].text


async def limits_the_prompt(request, call_next):
    if len(request.prompt.text) > 4000:
        raise InvalidRequest("Too long.", code="context_length_exceeded")
    return await call_next(request)


async def test_an_overflow_that_a_plugin_names_by_its_code_cuts_results(model, harbour):  # noqa: F811
    replies = call("echo", text="x", times=9000), "Done."
    options = {"plugins": plugin("limits_the_prompt", "workers"), "server": {"allow": ["echo"]}}
    async with with_tools(model, harbour, *replies, **options) as proxy:
        assert (await proxy.chat()).choices[0].message.content == "Done."
    assert "[Result cut" in proxy.worker.requests[1].text
