from itertools import pairwise

import anthropic
import pytest

from tests.api.rig import assistant, kinds, shared_loop, think, user
from tests.edits.rig import QUESTION, TOOL, extends, messages
from tests.harness import call

pytestmark = shared_loop


def tokens(value):
    return {"type": "input_tokens", "value": value}


def uses(value):
    return {"type": "tool_uses", "value": value}


def compact(trigger=2000, **more):
    return {"type": "compact_20260112", "trigger": tokens(trigger)} | more


def clear(**keys):
    return {"type": "clear_tool_uses_20250919"} | keys


def asking(history, *edits, **more):
    body = {"model": "m", "messages": history, "tools": [TOOL]}
    return body | ({"context_management": {"edits": list(edits)}} if edits else {}) | more


async def create(rig, history, *edits, **more):
    return await rig.anthropic.beta.messages.create(
        max_tokens=500, **asking(history, *edits, **more)
    )


async def test_a_long_conversation_is_summarized_and_goes_on_from_the_summary(rig):
    history = messages(3, 600)
    edit = compact(instructions="Keep every page number.")
    reply = await rig.message(beta=True, **asking(history, edit, system="Be brief."))
    assert kinds(reply.content) == ["compaction", "text"] and reply.stop_reason == "end_turn"
    assert reply.content[0].content.startswith("NOTES")
    asked, answered = rig.worker.requests[-2:]
    assert "page-002" in asked.text and "Keep every page number." in asked.text
    assert "page-" not in answered.text
    assert all(text in answered.text for text in ("Be brief.", "NOTES", "Read the book."))
    first, second = reply.usage.iterations
    assert (first.type, second.type) == ("compaction", "message")
    assert first.input_tokens + first.cache_read_input_tokens == len(asked.ids)
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == len(answered.ids)

    sent_back = [assistant([block.to_dict() for block in reply.content]), user("And now?")]
    for later in [*history, *sent_back], sent_back:
        assert kinds((await create(rig, later, edit, system="Be brief.")).content) == ["text"]
        assert extends(rig.worker.requests[-1], answered)


async def test_a_short_conversation_and_long_instructions_are_left_alone(rig):
    for more in {}, {"system": "Be brief. " * 300}:
        reply = await create(rig, messages(1, 100), compact(), **more)
        assert kinds(reply.content) == ["text"] and reply.context_management.applied_edits == []


async def test_the_default_trigger_is_lowered_to_the_context(rig):
    reply = await create(rig, messages(9, 600), {"type": "compact_20260112"})
    assert kinds(reply.content) == ["compaction", "text"]


async def test_a_pause_ends_the_reply_and_is_not_repeated(rig):
    history, edit = messages(3, 600), compact(pause_after_compaction=True)
    reply = await rig.message(beta=True, **asking(history, edit))
    assert kinds(reply.content) == ["compaction"] and reply.stop_reason == "compaction"
    assert [each.type for each in reply.usage.iterations] == ["compaction"]
    reply = await create(rig, [*history, assistant(reply.content)], edit)
    assert kinds(reply.content) == ["text"] and "NOTES" in rig.prompt


async def test_a_summary_alone(rig):
    history = [user("Hi"), assistant("Hello.")]
    asked = {"type": "summarize", "instructions": "Only the greetings."}
    reply = await rig.message(beta=True, **asking(history, compaction=asked))
    (block,) = reply.content
    assert (block.content, reply.stop_reason) == ("NOTES", "compaction") and block.signature
    assert "Only the greetings." in rig.prompt and "what the user wants" not in rig.prompt
    counted = await rig.anthropic.beta.messages.count_tokens(**asking(history, compaction=asked))
    assert counted == await rig.anthropic.beta.messages.count_tokens(**asking(history))


async def test_the_question_for_a_summary_extends_a_prompt_with_thoughts(rig):
    history = messages(1, 900)
    rig.worker.queue(think("The next page.") + call("weather", city="Oslo"))
    reply = await create(rig, history, compact())
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "y" * 900}
    await create(rig, [*history, assistant(reply.content), user([result])], compact())
    first, asked, _ = rig.worker.requests
    assert QUESTION in asked.text and extends(asked, first)


async def test_a_prefill_and_the_form_of_the_answer_do_not_reach_the_summary(rig):
    history = [*messages(3, 600), assistant("The end is")]
    reply = await create(rig, history, compact(), stop_sequences=["OTE"])
    asked, answered = rig.worker.requests
    assert reply.content[0].content.startswith("NOTES") and "The end is" not in asked.text
    assert answered.text.endswith("The end is")


async def test_without_a_summary_the_conversation_goes_on_whole(rig):
    history = messages(3, 600)
    rig.worker.queue("", "")
    reply = await create(rig, history, compact())
    assert kinds(reply.content) == ["compaction", "text"] and reply.content[0].content is None
    await create(rig, [*history, assistant(reply.content), user("More.")])
    assert "page-000" in rig.prompt


@pytest.mark.parametrize("content", ["", 7, {"text": "x"}])
async def test_a_damaged_block_ends_no_conversation(rig, content):
    history = [user("Hi"), assistant([{"type": "compaction", "content": content}]), user("So?")]
    await rig.message(beta=True, messages=history)
    assert "Hi" in rig.prompt and "summary is lost" in rig.prompt and "compaction" in rig.warnings


async def test_another_servers_block_is_read_with_its_changes_of_tools(rig):
    added = {"type": "tool_definition", "definition": TOOL | {"name": "tide"}}
    block = {"type": "compaction", "content": "THEIRS", "signature": "x", "encrypted_content": "y"}
    block["tool_changes"] = [{"type": "tool_addition", "tool": added}]
    late = {"type": "tool_result", "tool_use_id": "gone", "content": "sleet"}
    await create(rig, [assistant([block]), user([late])])
    assert all(text in rig.prompt for text in ("THEIRS", '"tide"', "sleet"))


async def test_old_results_are_cleared_and_reported(rig):
    edit = clear(trigger=tokens(100), keep=uses(1), clear_tool_inputs=True)
    body = asking(messages(3, 600), edit)
    reply = await rig.message(beta=True, **body)
    assert [f"page-00{n}" in rig.prompt for n in range(3)] == [False, False, True]
    assert [f'"c{n}"' in rig.prompt for n in range(3)] == [False, False, True]
    (applied,) = reply.context_management.applied_edits
    counted = await rig.anthropic.beta.messages.count_tokens(**body)
    whole = await rig.anthropic.beta.messages.count_tokens(**asking(messages(3, 600)))
    assert counted.input_tokens == len(rig.worker.requests[-1].ids)
    assert counted.context_management.original_input_tokens == whole.input_tokens
    assert applied.cleared_tool_uses == 2
    assert applied.cleared_input_tokens == pytest.approx(
        whole.input_tokens - counted.input_tokens, abs=8
    )


@pytest.mark.parametrize(
    ("keys", "cleared"),
    [
        ({"trigger": uses(3)}, 3),
        ({"trigger": uses(4)}, 0),
        ({"trigger": uses(3), "exclude_tools": ["weather"]}, 0),
        ({"trigger": uses(3), "clear_at_least": tokens(2000)}, 0),
        ({"trigger": tokens(5000)}, 0),
    ],
)
async def test_what_decides_whether_results_are_cleared(rig, keys, cleared):
    reply = await create(rig, messages(4, 300), clear(keep=uses(1), **keys))
    assert sum(x.cleared_tool_uses for x in reply.context_management.applied_edits) == cleared
    assert rig.prompt.count("page-") == 4 - cleared


async def test_clearing_keeps_the_cache_on_most_turns(rig):
    rig.worker.respond = lambda _: think("Next.") + call("weather", city="Oslo")
    history = [user("Read the book.")]
    for _ in range(14):
        reply = await create(rig, history, clear(trigger=tokens(4000), keep=uses(1)))
        result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "x" * 600}
        history += [assistant(reply.content), user([result])]
    grew = [extends(later, earlier) for earlier, later in pairwise(rig.worker.requests)]
    assert 1 <= grew.count(False) <= 3


async def test_old_thoughts_are_cleared_even_if_the_proxy_remembers_them(rig):
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}}
    history = []
    for n in range(4):
        rig.worker.queue(think(f"Thought {n}.") + f"Answer {n}.")
        reply = await create(rig, history := [*history, user(f"Question {n}?")], edit)
        history.append(assistant(reply.content))
    assert [f"Thought {n}." in rig.prompt for n in range(3)] == [False, True, True]
    (applied,) = reply.context_management.applied_edits
    assert applied.cleared_thinking_turns == 1 and applied.cleared_input_tokens >= len("Thought 0.")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (asking([user("Hi")], compact(-1)), r"edits\[0\].trigger.value"),
        (asking([user("Hi")], clear(keep=tokens(1))), r"edits\[0\].keep.type"),
        (asking([user("Hi")], compact(), compact()), "only one"),
        (asking([user("Hi")], compact(), compaction={"type": "summarize"}), "combined"),
    ],
)
async def test_a_bad_edit_is_named(rig, body, cause):
    with pytest.raises(anthropic.BadRequestError, match=cause):
        await rig.anthropic.beta.messages.create(max_tokens=9, **body)
