"""What the kit promises to those who write tests with it."""

import asyncio
import json

import pytest

from proxy.core.errors import InvalidRequest, WorkerFailed
from proxy.testing import Reply, ScriptedWorker, write_model
from tests.workers.engines.jobs import Output, job, run


def test_a_byte_is_its_own_token_and_markers_are_single(tmp_path):
    folder = write_model(tmp_path / "new", tokens=["[A]"], special=["[B]"], eos="</s>")
    worker = ScriptedWorker(folder)
    text = "".join(map(chr, range(0x800))) + "世🌍"
    assert worker.encode(text) == list(text.encode()) and worker.decode(text.encode()) == text
    assert len(worker.encode("[A][B]<|im_start|>")) == 3
    assert worker.eos_ids == worker.encode("</s>")
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    assert [token["content"] for token in added if not token["special"]] == ["[A]"]


async def test_queued_replies_come_before_computed_ones(model, reach):
    async with ScriptedWorker(model, "first") as worker:
        adapter = await reach(worker.url)
        worker.respond = lambda request: request.text.upper()
        outputs = [await run(adapter, job(b"echo")) for _ in range(2)]
        assert [worker.decode(output.ids[:-1]) for output in outputs] == ["first", "ECHO"]
        assert not any(request.cancelled for request in worker.requests)
        worker.respond = None
        with pytest.raises(InvalidRequest, match="no reply left"):
            await run(adapter, job())


@pytest.mark.parametrize(("place", "sent"), [(0, b""), ("b", b"ab"), (4, b"abcd")])
async def test_a_reply_holds_and_breaks_at_the_exact_place(model, reach, place, sent):
    held = Reply("abcd", per_chunk=3, eos=False, hold_at=place)
    broken = Reply("abcd", per_chunk=3, eos=False, break_at=place)
    async with ScriptedWorker(model, held, broken) as worker:
        adapter = await reach(worker.url)
        running = asyncio.create_task(run(adapter, job()))
        await held.held.wait()
        assert (bytes(worker.requests[0].output), worker.active) == (sent, 1)
        held.release()
        assert bytes((await running).ids) == b"abcd"

        output = Output()
        with pytest.raises(WorkerFailed):
            await run(adapter, job(), output)
        assert bytes(output.ids) == sent and not worker.requests[1].cancelled


async def test_the_context_bounds_prompt_and_reply(model, reach):
    async with ScriptedWorker(model, "abcdef", context_length=8) as worker:
        adapter = await reach(worker.url)
        output = await run(adapter, job(b"12345"))
        assert (bytes(output.ids), output.finish) == (b"abc", "length")
        with pytest.raises(InvalidRequest, match="1 to 7 tokens"):
            await run(adapter, job(b"12345678"))
