from itertools import pairwise

import openai
import pytest

from proxy.testing import Reply
from tests.api.rig import assistant, kinds, rigged, shared_loop, think, user
from tests.edits.rig import CONTEXT, FUNCTION, extends, items, page
from tests.harness import call

pytestmark = shared_loop

TRIGGER = {"type": "compaction_trigger"}
AUTOMATIC = {"context_management": [{"type": "compaction", "compact_threshold": 2000}]}
RULES = {"role": "developer", "content": "Never guess."}


def plain(output):
    return [item.to_dict(warnings=False) for item in output]


async def test_a_compaction_works_on_another_replica_without_a_store(rig, tmp_path):
    history = [RULES, *items(3, 600), assistant("It is read.")]
    compacted = await rig.openai.responses.compact(model="m", input=history)
    assert compacted.object == "response.compaction"
    assert kinds(compacted.output) == ["message", "message", "compaction"]
    assert compacted.usage.input_tokens == len(rig.worker.requests[-1].ids)
    async with rigged(tmp_path) as other:
        await other.create("Yes.", input=[*plain(compacted.output), user("Good?")], store=False)
        places = map(other.prompt.index, ("Never guess.", "Read the book.", "NOTES", "Good?"))
        assert (found := [*places]) == sorted(found) and "page-" not in other.prompt


async def test_compacting_a_stored_response_extends_its_prompt(rig):
    body = {"input": items(1, 99), "tools": [FUNCTION], "instructions": "Be brief."}
    response = await rig.create(think("Hm.") + "Read.", reasoning={"effort": "low"}, **body)
    await rig.openai.responses.compact(model="m", previous_response_id=response.id)
    first, asked = rig.worker.requests
    assert extends(asked, first)


async def test_long_messages_of_the_users_are_not_kept(rig):
    history = [user("Short."), assistant("So."), user(page(1, 3000)), assistant("So.")]
    compacted = await rig.openai.responses.compact(model="m", input=history)
    assert [item.content[0].text for item in compacted.output[:-1]] == ["Short."]


async def test_a_trigger_gives_the_item_alone(rig):
    history = items(3, 600)
    response = await rig.response(
        input=[*history, TRIGGER], tools=[FUNCTION], tool_choice="required"
    )
    assert kinds(response.output) == ["compaction"] and rig.worker.requests[-1].grammar is None
    assert "response.compaction.compacting" in [event["type"] for event in rig.events]
    await rig.create(input=[user("Kept."), *plain(response.output)])
    assert "Kept." in rig.prompt and "NOTES" in rig.prompt
    await rig.create(input="Next.", previous_response_id=response.id)
    assert "NOTES" in rig.prompt and "page-" not in rig.prompt and not rig.warnings


async def test_a_threshold_compacts_inside_a_request(rig):
    history, body = [RULES, *items(3, 600)], AUTOMATIC | {"instructions": "Be brief."}
    response = await rig.response(input=history, **body)
    asked, answered = rig.worker.requests[-2:]
    assert kinds(response.output) == ["compaction", "message"]
    assert response.usage.input_tokens == len(asked.ids) + len(answered.ids)
    since = [*plain(response.output), user("More.")]
    stored = {"input": "More.", "previous_response_id": response.id}
    for later in {"input": [*history, *since]}, {"input": since}, stored:
        following = await rig.create(**later, **body)
        assert kinds(following.output) == ["message"] and extends(rig.worker.requests[-1], answered)
    listed = await rig.openai.responses.input_items.list(following.id, order="asc")
    assert kinds(listed.data) == ["message", "compaction", "message", "message"]


async def test_the_open_question_survives_many_compactions(rig):
    history = items(3, 600)
    for _ in range(3):
        response = await rig.create(input=history, **AUTOMATIC)
        assert rig.prompt.count("Read the book.") == rig.prompt.count("NOTES") == 1
        history = [*plain(response.output[:1]), *items(3, 600)[1:]]


async def test_a_history_that_no_longer_fits_is_read_in_pieces(rig):
    rig.worker.respond = lambda _: f"NOTES-{len(rig.worker.requests)}"
    history = [*items(30, 700), user(page(30, 2 * CONTEXT) + " the end")]
    compacted = await rig.openai.responses.compact(model="m", input=history)
    prompts = [request.text for request in rig.worker.requests]
    assert sum(text.count("page-") for text in prompts) == 31 and "the end" in prompts[-1]
    assert all(f"NOTES-{n}" in text for n, text in enumerate(prompts[1:], 1))
    assert "<transcript>" not in prompts[0]
    assert compacted.usage.input_tokens == sum(len(x.ids) for x in rig.worker.requests)


async def test_the_pieces_are_bounded(rig):
    await rig.create(input=[user(page(0, 60 * CONTEXT) + " the end"), TRIGGER])
    assert len(rig.worker.requests) <= 32 and "too long to be summarized" in rig.warnings
    assert "page-000" in rig.worker.requests[0].text and "the end" in rig.prompt


async def test_a_model_that_calls_a_tool_is_asked_again_without_tools(rig):
    wrong = "I will look." + call("weather", city="Oslo")
    response = await rig.create(wrong, input=[*items(2, 99), TRIGGER], tools=[FUNCTION])
    assert kinds(response.output) == ["compaction"]
    assert "<tools>" not in rig.prompt and "page-001" in rig.prompt


async def test_the_result_of_a_compacted_call_is_still_read(rig):
    *history, result = items(1, 99)
    compacted = await rig.openai.responses.compact(model="m", input=history)
    await rig.create(input=[*plain(compacted.output), result])
    assert "page-000" in rig.prompt


async def test_failures(rig):
    rig.worker.queue("", "")
    with pytest.raises(openai.InternalServerError, match="no summary"):
        await rig.openai.responses.compact(model="m", input="Hi")
    with pytest.raises(openai.BadRequestError, match="no conversation"):
        await rig.openai.responses.compact(model="m", input=[RULES])
    with pytest.raises(openai.BadRequestError, match="model"):
        await rig.openai.post("/responses/compact", body={"input": "Hi"}, cast_to=object)


async def test_hanging_up_stops_the_summary(rig):
    rig.worker.queue(reply := Reply("NOTES", hold_at=2))
    async with await rig.openai.responses.create(
        model="m", input=[user("Hi"), TRIGGER], stream=True
    ):
        await reply.held.wait()
    await rig.worker.requests[-1].ended.wait()
    assert rig.worker.requests[-1].cancelled


async def test_a_foreign_or_damaged_item_ends_no_conversation(rig):
    ours = (await rig.openai.responses.compact(model="m", input="Hi")).output[-1].encrypted_content
    flipped = ours[:40] + ("A" if ours[40] != "A" else "B") + ours[41:]
    for content in "gAAAAAB", ours[:-8], flipped, "summary.v1.é", "", None, 7:
        item = {"type": "compaction", "encrypted_content": content}
        await rig.create(input=[user("Before."), assistant("So."), item, user("After.")])
        assert all(text in rig.prompt for text in ("Before.", "So.", "is lost", "After."))
        assert "compaction item" in rig.warnings


async def test_truncation_drops_the_oldest_turns(rig):
    turns = [x for n in range(20) for x in (user(page(n, 600)), assistant(f"Seen {n}."))]
    body = {"input": [RULES, *turns, user("Last.")], "truncation": "auto"}
    response = await rig.create(**body)
    assert response.truncation == "auto" and "oldest turns" in rig.warnings
    assert all(text in rig.prompt for text in ("Never guess.", "page-019", "Last."))
    assert "page-000" not in rig.prompt and rig.prompt.count("page-") == rig.prompt.count("Seen")
    assert not (await rig.create(**body | {"input": turns[:3]}), rig.warnings)[1]
    counted = await rig.openai.responses.input_tokens.count(model="m", **body)
    assert counted.input_tokens == len(rig.worker.requests[0].ids)


async def test_truncation_keeps_the_task_and_on_most_turns_the_cache(rig):
    rig.worker.respond = lambda _: call("weather", city="Oslo")
    history = [user("Read the book.")]
    for n in range(24):
        (made,) = (await rig.create(input=history, tools=[FUNCTION], truncation="auto")).output
        result = {"type": "function_call_output", "call_id": made.call_id, "output": page(n, 400)}
        history += [made.to_dict(), result]
        assert (
            "Read the book." in rig.prompt and len(rig.worker.requests[-1].ids) <= CONTEXT * 7 / 8
        )
    grew = [extends(later, earlier) for earlier, later in pairwise(rig.worker.requests)]
    assert 1 <= grew.count(False) <= 5


async def test_truncation_cuts_no_message(rig):
    await rig.create(input=[*items(3, 600), user(page(9, CONTEXT - 400))], truncation="auto")
    assert rig.prompt.count("page-") == 1
    with pytest.raises(openai.BadRequestError) as refusal:
        await rig.create(input=[*items(3, 600), user(page(9, CONTEXT))], truncation="auto")
    assert refusal.value.code == "context_length_exceeded"
