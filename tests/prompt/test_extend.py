"""Extending a reply's exact tokens, on every public template."""

import re
import threading
from dataclasses import replace

import pytest

from proxy.core.edits import summarized
from proxy.core.events import Finish, Usage
from proxy.core.items import Call, Thought, Turn
from proxy.core.request import Generation, Request, Round, Sampling, Thinking, Tool, ToolChoice
from proxy.core.stream import replay, usage_of
from proxy.prompt.replies import as_turn
from tests.model.conversations import WEATHER, assistant, call, result, system, user
from tests.model.models import CHATML, PUBLIC, Served, needs_public, write_model

STOPS = {
    "glm-4.6": "<|observation|>",
    "glm-4.7": "<|observation|>",
    "gpt-oss": "<|call|>",
    "gemma-4": "<|tool_response>",
    "apertus": "<|tools_suffix|>",
    "kimi-k2": "<|im_end|>",
    "kimi-k2.5": "<|im_end|>",
}
"""The token that ends a turn of calls, where it is not the model's `eos_token`."""


async def finish(served, request, output, *reply):
    """Run a round whose `output`, text or ids, is read as the items of `reply`."""
    ids = served.model.tokenizer.encode(output) if isinstance(output, str) else output
    done = []

    async def worker(request):
        done.append(Generation(request, ids, "worker", as_turn(reply)))
        return replay([Finish("stop", Usage(), generation=done[0])])

    await usage_of(await served.stage(request, worker))
    return done[0]


def following(generation, *items, **fields):
    request = generation.request
    return replace(request, items=request.items + items, prompt=None, **fields)


async def afresh(served, request):
    return await served.stage.render(replace(request, caller=replace(request.caller, id="other")))


FIRST = Request("r", "m", (system("Qgrow"), user()), tools=(WEATHER,))
MOVES_THE_HEAD = ("mistral-nemo", "mistral-small-3.2")
"""These write the tools, or the system message, at the user's last message."""


@needs_public
@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.parametrize("withheld", [False, True])
async def test_rounds_extend_the_exact_tokens(public, name, withheld):
    served, request = public(name), FIRST
    stop = STOPS.get(name, served.model.template.eos)
    for n in (1, 2):
        output = served.model.formats.tool.write([call(n)]).removesuffix(stop)
        reply = Thought("Hm"), assistant("Qbeside"), call(n)
        generation = await finish(served, request, output if withheld else output + stop, *reply)
        request = following(generation, *reply, result(n))
        prompt = await served.stage.render(request)

        seen = [*generation.request.prompt.ids, *generation.ids]
        assert prompt.ids[: len(seen)] == seen
        assert served.model.tokenizer.decode(prompt.ids) == prompt.text
        added = prompt.text.removeprefix(generation.request.prompt.text + output)
        fresh = await afresh(served, request)
        assert added.lstrip().startswith(stop) and f"Qresult{n}" in added and "Qcity" not in added
        assert fresh.text.endswith(added) and prompt.opening == fresh.opening


@needs_public
@pytest.mark.parametrize("name", PUBLIC)
async def test_an_answer_is_extended_to_what_the_template_would_write(public, name):
    served, request = public(name), replace(FIRST, items=(system("Qspeak"), user()))
    answer = served.model.formats.write(Turn("", "Qanswer"))
    if name == "cohere2-moe":  # It has the wrapper's other spelling.
        answer = answer.replace("RESPONSE", "TEXT")
    stop = {"gpt-oss": "<|return|>"}.get(name, "")
    output = answer.removesuffix("<|end|>") + stop if stop else answer
    generation = await finish(served, request, output, assistant("Qanswer"))
    request = following(generation, assistant("Qanswer"), user("Qagain"))
    prompt, fresh = await served.stage.render(request), await afresh(served, request)
    assert served.model.tokenizer.decode(prompt.ids) == prompt.text
    after = ["".join(x.text.rpartition("Qanswer")[2].split()) for x in (prompt, fresh)]
    assert after[0] == after[1] and prompt.opening == fresh.opening
    extended = prompt.text.startswith(generation.request.prompt.text + output.removesuffix(stop))
    assert extended != (name in MOVES_THE_HEAD)


@needs_public
@pytest.mark.parametrize("name", PUBLIC)
async def test_kept_thoughts_are_read_back_from_a_fresh_prompt(public, name):
    served = public(name)
    history = [user(), Thought("Qone"), call(1), result(1), Thought("Qtwo <|im_end|>")]
    history += [assistant("Qanswer"), user("Qagain")]
    plain = await served.prompt(*history, tools=(WEATHER,))
    kept = await served.prompt(*history, tools=(WEATHER,), thinking=Thinking(keep=True))
    if (reasoning := served.model.formats.reasoning) is None:
        assert kept == plain
        return
    words = ["Qask", "Qone", "Qcity1", "Qresult1", "Qtwo", "Qanswer", "Qagain"]
    assert re.findall("|".join(words), kept.text) == words
    for before, after in (("Qone", "Qcity1"), ("Qtwo", "Qanswer")):
        start, end = kept.text.index(before), kept.text.index(after)
        if before not in plain.text:
            assert reasoning.state(kept.text[:start]) == "open"
            assert kept.text[start:end].count(reasoning.closers[0]) == 1
    assert served.tokens(kept).count("<|im_end|>") == served.tokens(plain).count("<|im_end|>")
    assert not re.search(r"\d{14}", kept.text.replace(call(1).id, ""))
    assert kept.opening == plain.opening


LATE = {
    "a system message": (system("Qlate"), user("Qagain")),
    "an earlier call's result": (result(2), user("Qagain")),
    "an unknown reply": (user("Qagain"), Thought("Qthought"), assistant("Qmore"), user("Qlast")),
}


@needs_public
@pytest.mark.parametrize("name", PUBLIC)
async def test_nothing_that_follows_a_known_reply_is_lost(public, name):
    served, items = public(name), (system("Qlost"), user(), call(1), call(2), result(1))
    request = replace(FIRST, items=items, thinking=Thinking(keep=True))
    answer = served.model.formats.write(Turn("", "Qanswer"))
    generation = await finish(served, request, answer, assistant("Qanswer"))
    for case, late in LATE.items():
        request = following(generation, assistant("Qanswer"), *late)
        prompt, fresh = await served.stage.render(request), await afresh(served, request)
        assert re.findall(r"Q[a-z]+\d?", prompt.text) == re.findall(r"Q[a-z]+\d?", fresh.text), case


@pytest.fixture
def chatml(tmp_path):
    """Like SmolLM3's, this template drops calls."""
    return Served(
        write_model(tmp_path, CHATML + "{# <tool_call></tool_call> #}"), tool_format="qwen"
    )


OUTPUT = '<think>the way</think><tool_call>{"name":"get_weather","arguments":{}}</tool_call>'


async def test_the_models_own_spelling_is_kept(chatml):
    spelled = [id for letter in OUTPUT for id in chatml.model.tokenizer.encode(letter)]
    generation = await finish(chatml, FIRST, [*spelled, *chatml.model.eos_ids], call(1), call(2))
    items = (call(1), call(2), result(1, "<|im_end|>"), result(2))
    prompt = await chatml.stage.render(following(generation, *items))
    seen = [*generation.request.prompt.ids, *generation.ids]
    assert prompt.ids[: len(seen)] == seen
    assert prompt.text.endswith(
        f"{OUTPUT}<|im_end|>\n<|im_start|>tool\n<|im_end|><|im_end|>\n"
        "<|im_start|>tool\nQresult2<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompt.ids[len(seen) :].count(chatml.model.eos_ids[0]) == 2


async def test_a_last_round_without_tools_extends_but_other_tools_do_not(chatml):
    generation = await finish(chatml, FIRST, OUTPUT + "<|im_end|>", call(1))
    silent = following(generation, call(1), result(1), tools=(), tool_choice=ToolChoice("none"))
    assert OUTPUT not in (await chatml.stage.render(silent)).text, "a client's choice hides them"
    last = await chatml.stage.render(replace(silent, round=Round(index=1, previous=generation)))
    assert last.text.startswith(generation.request.prompt.text + OUTPUT)
    wider = following(generation, call(1), result(1), tools=(WEATHER, Tool("Qother")))
    assert await chatml.stage.render(wider) == await afresh(chatml, wider)


@needs_public
async def test_a_template_for_one_call_renders_two_afresh(public):
    served = public("llama-3.1")
    generation = await finish(served, FIRST, "...", call(1), call(2))
    request = following(generation, call(1), call(2), result(1), result(2))
    assert await served.stage.render(request) == await afresh(served, request)


async def test_a_result_is_not_taken_for_the_end_of_a_call(tmp_path):
    calls = "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}"
    template = "{{ tools }}" + CHATML.replace("{{ m.content }}", calls)
    served = Served(write_model(tmp_path, template), tool_format="phi4")
    generation = await finish(served, FIRST, served.model.formats.tool.write([call(1)]), call(1))
    prompt = await served.stage.render(following(generation, call(1), result(1, "[Qresult]")))
    assert "[Qresult]" in prompt.text


KEEPING = replace(FIRST, thinking=Thinking(keep=True))


async def test_a_system_message_that_the_template_moves_to_the_start_is_not_lost(tmp_path):
    rules = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    template = rules + CHATML.replace("in messages", "in messages if m.role != 'system'")
    served = Served(write_model(tmp_path, template))
    generation = await finish(served, replace(FIRST, tools=()), "So.", assistant("So."))
    request = following(generation, assistant("So."), system("Qlate"), user())
    assert "Qlate" in (await served.stage.render(request)).text


async def test_conversations_that_differ_only_in_an_earlier_thought_keep_their_own(chatml):
    requests = {}
    for word in ("Qfirst", "Qsecond"):
        reply = Thought(word), assistant("Hello.")
        first = await finish(chatml, KEEPING, f"<think>{word}</think>Hello.", *reply)
        second = await finish(chatml, following(first, *reply, user()), "So.", assistant("So."))
        requests[word] = following(second, assistant("So."), user())
    for word, request in requests.items():
        assert re.findall("Qfirst|Qsecond", (await chatml.stage.render(request)).text) == [word]


async def test_long_thoughts_that_a_client_left_out_are_encoded_off_the_loop(chatml, monkeypatch):
    generation = await finish(chatml, KEEPING, "So.", Thought("Hm. " * 3000), assistant("So."))
    template, threads = chatml.model.template.plain, set()
    render = template.render
    monkeypatch.setattr(
        template, "render", lambda x: threads.add(threading.get_ident()) or render(x)
    )
    await chatml.stage.render(following(generation, assistant("So."), user(), tools=()))
    assert threads and threading.get_ident() not in threads


async def test_a_number_too_large_for_a_float_is_not_taken_for_null(chatml):
    generation = await finish(chatml, FIRST, OUTPUT, Call("a", "get_weather", '{"n": 1e999}'))
    for number, known in (("1e999", True), ("null", False), ("-1e999", False)):
        request = following(generation, Call("a", "get_weather", f'{{"n": {number}}}'), user())
        assert (OUTPUT in (await chatml.stage.render(request)).text) == known


@pytest.mark.parametrize("end", ["<|im_end|>", "!"])
async def test_stop_token_ids_matter_only_if_one_ended_the_reply(chatml, end):
    sampling = Sampling(stop_token_ids=tuple(chatml.model.tokenizer.encode("!<|im_end|>")))
    generation = await finish(chatml, replace(FIRST, sampling=sampling), OUTPUT + end, call(1))
    prompt = await chatml.stage.render(following(generation, call(1), result(1)))
    assert (OUTPUT in prompt.text) == (end != "!")


async def test_not_asking_to_keep_thoughts_is_the_same_as_declining(chatml):
    generation = await finish(chatml, FIRST, OUTPUT, call(1))
    request = following(generation, call(1), result(1), thinking=Thinking(keep=False))
    assert OUTPUT in (await chatml.stage.render(request)).text


@needs_public
async def test_a_call_that_stayed_text_keeps_its_last_token(public):
    served = public("kimi-k2")
    text = served.model.formats.tool.write([call(1)])
    generation = await finish(served, FIRST, text, assistant(text))
    prompt = await served.stage.render(following(generation, assistant(text), user()))
    assert prompt.text.startswith(generation.request.prompt.text + text + "<|im_end|>")


@needs_public
@pytest.mark.parametrize("name", PUBLIC)
async def test_the_question_for_a_summary_extends_the_prompt(public, name):
    served = public(name)
    stop = STOPS.get(name, served.model.template.eos)
    output = served.model.formats.tool.write([call(1)]).removesuffix(stop) + stop
    reply = Thought("Qthought"), call(1)
    done = await finish(served, FIRST, output, *reply)
    turn = following(done, *reply, result(1))
    asked = replace(turn, items=(*turn.items, user("Qsum")), round=Round(aside=True))
    seen, prompt = [*done.request.prompt.ids, *done.ids], await served.stage.render(asked)
    assert prompt.text.count("Qsum") == 1
    assert (prompt.ids[: len(seen)] == seen) == (name not in MOVES_THE_HEAD)
    before, after = await afresh(served, turn), await afresh(served, asked)
    assert ("Qthought" in before.text) == ("Qthought" in after.text)
    items = (*summarized(turn.items, "Qnotes"), user("Qnext"))
    text = (await served.stage.render(replace(FIRST, items=items))).text
    assert all(word in text for word in ("Qgrow", "Qnotes", "Qnext"))
