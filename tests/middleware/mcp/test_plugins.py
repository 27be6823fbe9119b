"""Plugins around each call, and plugins that edit the conversation between rounds."""

from dataclasses import replace

import pytest

from proxy import Call, Forbidden, Result, Text, TextDelta, Thought, ToolResult
from proxy.testing import Reply
from tests.harness import ROOT, call
from tests.mcp.servers import key
from tests.middleware.mcp.conversation import outputs, with_tools
from tests.middleware.mcp.test_approvals import ASKING, answer, respond

runs = []


def plugins(*names, before="tool"):
    return [{"use": f"{__name__}:{name}", "before": before} for name in names]


async def test_the_example_guards_a_call_and_redacts_a_result(model, harbour):
    settings = {"tool": "pay", "max_amount": 100}
    guard = [
        {"use": f"{ROOT}/examples/plugins/guard.py:Guard", "before": "tool", "settings": settings}
    ]
    dear, cheap = key(), key()
    written = call("pay", key=dear, amount=101) + call("pay", key=cheap, amount=100)
    async with with_tools(model, harbour, written, "Done.", plugins=guard) as s:
        told = outputs(await s.chat())
    assert told == [
        "Error: The most that may be paid is 100. The call was not run.",
        "paid with [card number]",
    ]
    assert (harbour.count(f"paid {dear}"), harbour.count(f"paid {cheap}")) == (0, 1)
    assert all(text in s.worker.requests[1].text for text in told)
    assert "4111" not in s.worker.requests[1].text


async def acts(run, call_next):
    """Does what the start of the key says."""
    runs.append(run)
    how, _, berth = run.arguments["key"].partition(":")
    plain = replace(run, arguments={"key": berth})
    match how:
        case "edit":
            return await call_next(plain)
        case "mutate":
            run.arguments["key"] = ["s3cret"]
        case "mistype":
            run = replace(run, arguments={"key": ["s3cret"]})
        case "garble":
            run = replace(run, arguments={"key": "s3cret\ud800"})
        case "redirect":
            run = replace(plain, name="slow_write")
        case "answer":
            return ToolResult("from the cache")
        case "crash":
            raise RuntimeError("s3cret")
        case "forget":
            await call_next(plain)
            return None
        case "regret":
            await call_next(plain)
            raise Forbidden("Classified.")
        case "twice":
            await call_next(run)
    return await call_next(run)


async def brackets(run, call_next):
    result = await call_next(run)
    return replace(result, text=f"[{result.text}]")


async def test_whatever_a_plugin_does_the_model_is_told_the_truth(model, harbour):
    broken = "Error: A plugin changed the arguments, and they break the schema."
    failed = "Error: A plugin of the proxy failed."
    not_run, withheld = "The call was not run.", "The call was made, but its result is withheld."
    expected = {
        "edit": "receipt {}",
        "mutate": f"{broken} {not_run}",
        "mistype": f"{broken} {not_run}",
        "garble": "Error: A plugin changed the arguments, and they are not JSON: 'utf-8' codec "
        f"can't encode character '\\ud800' in position 6: surrogates not allowed. {not_run}",
        "redirect": f"Error: A plugin may change only the arguments of a call. {not_run}",
        "answer": "from the cache",
        "crash": f"{failed} {not_run}",
        "forget": f"{failed} {withheld}",
        "regret": f"Error: Classified. {withheld}",
    }
    berths = {how: key() for how in expected}
    written = "".join(call("book", key=f"{how}:{berth}") for how, berth in berths.items())
    async with with_tools(model, harbour, written, "Done.", plugins=plugins("acts")) as s:
        told = outputs(await s.chat())
    assert told == [text.format(berths[how]) for how, text in expected.items()]
    booked = [how for how, berth in berths.items() if harbour.count(f"booked {berth}")]
    assert booked == ["edit", "forget", "regret"]


async def test_plugins_nest_in_order_and_see_the_servers_own_name(model, harbour):
    runs.clear()
    options = {"plugins": plugins("brackets", "acts"), "server": {"aliases": {"book": "reserve"}}}
    async with with_tools(model, harbour, call("reserve", key="answer:"), "Done.", **options) as s:
        assert outputs(await s.chat()) == ["[from the cache]"]
    [run] = runs
    assert (run.server, run.name, run.caller.headers["authorization"]) == (
        "harbour",
        "book",
        "Bearer key",
    )


async def test_an_approved_call_runs_once_as_approved_or_not_at_all(model, harbour):
    berth = key()
    async with with_tools(model, harbour, server=ASKING, plugins=plugins("acts")) as s:
        for how, told in [("same", "receipt"), ("edit", "user approved"), ("twice", "only once")]:
            s.worker.queue(call("book", key=f"{how}:{berth}"), "Done.")
            first = await respond(s, "Book it.")
            await respond(s, answer(first), previous_response_id=first.id)
            assert told in s.worker.requests[-1].text
    counts = [harbour.count(f"booked {how}{berth}") for how in ("same:", "edit:", "", "twice:")]
    assert counts == [1, 0, 0, 1]


async def test_counting_runs_no_tool_and_uses_up_no_approval(model, harbour):
    berth = key()
    async with with_tools(model, harbour, call("book", key=berth), "Done.", server=ASKING) as s:
        first = await respond(s, "Book it.")
        again = {"input": answer(first), "previous_response_id": first.id}
        assert (await s.client.responses.input_tokens.count(model="m", **again)).input_tokens
        assert not harbour.count(f"booked {berth}")
        assert (await s.client.responses.create(model="m", **again)).output_text == "Done."


def without_ann(item):
    field = "arguments" if isinstance(item, Call) else "text"
    return replace(item, **{field: getattr(item, field).replace("Ann", "***")})


class Redacting:
    def feed(self, events):
        return [without_ann(event) if type(event) is TextDelta else event for event in events]

    def finish(self):
        return []


async def redacts(request, call_next):
    """From the last round on, it edits what the request's header names."""
    what, last = request.caller.headers["x-edit"], request.round.index == 2
    kind = {"text": Text, "thought": Thought, "call": Call, "result": Result}.get(what, ())
    if last:
        items = tuple(without_ann(x) if isinstance(x, kind) else x for x in request.items)
        request = replace(request, items=items)
    if last and what == "tools":
        request = replace(request, tools=tuple(x for x in request.tools if x.name != "book"))
    if last and what == "arguments":
        request = replace(request, template_args={"enable_thinking": False})
    stream = await call_next(request)
    return stream.pipe(Redacting()) if what == "output" else stream


@pytest.mark.parametrize("before", ["tool_choice", "prompt"])
async def test_an_edit_between_rounds_reaches_the_model(model, harbour, before):
    gone = {
        "text": ["Ann asks", "Ann says"],
        "thought": ["Ann thinks"],
        "call": ["Ann calls"],
        "result": ["Ann rAnn r"],
        "output": ["Ann says"],
        "tools": ['"book"'],
        "arguments": [],
        "nothing": [],
    }
    first_stands = "nothing", "thought", "output", "result"
    parts = {part for each in gone.values() for part in each}
    # Only a fresh render loses these spaces.
    first = call("echo", text="Ann r", times=2).replace('"times": ', '"times":   ')
    second = "<think>Ann thinks</think>Ann says" + call("echo", text="Ann calls", times=0)
    ask = [{"role": "user", "content": "Ann asks"}]
    async with with_tools(model, harbour, plugins=plugins("redacts", before=before)) as s:
        for what, missing in gone.items():
            s.worker.queue(first, Reply(second, per_chunk=1000), "Done.")
            await s.chat(ask, extra_headers={"x-edit": what})
            prompt = s.worker.requests[-1].text
            assert {part for part in parts if part not in prompt} == {*missing}, what
            assert ('"times":   ' in prompt) == (what in first_stands), what
