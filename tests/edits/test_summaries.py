"""Summaries beside the rest of the chain: the MCP loop, real templates and chat upstreams."""

import subprocess
import sys

from proxy.testing import ScriptedWorker, running_proxy, write_model
from tests.api.rig import LEDGER, Rig, assistant, kinds, rigged, think, user
from tests.edits.rig import FUNCTION, QUESTION, extends, items, summarizing
from tests.harness import call
from tests.prompt.test_growth import FORGETFUL

TRIGGER = {"type": "compaction_trigger"}


async def test_the_question_extends_the_cached_prompt_on_any_replica(tmp_path):
    """Though the template drops thoughts once the user speaks, and the question is the user's."""
    model = write_model(tmp_path, template=FORGETFUL)
    async with ScriptedWorker(model) as worker:
        settings = {"models": [{"name": "m", "workers": [worker.url], "tokenizer": str(model)}]}
        async with running_proxy(settings) as one, running_proxy(settings) as other:
            rig, replica = Rig(worker, one), Rig(worker, other)
            body = {"tools": [FUNCTION], "store": False}
            history = [user("Hi")]
            history += (await rig.create(think("Old.") + "Hello.", input=history, **body)).output
            history.append(user("Weather?"))
            for city in "Oslo", "Bergen":
                script = think(f"Now {city}.") + call("weather", city=city)
                history += (await rig.create(script, input=history, **body)).output
                result = {"call_id": history[-1].call_id, "output": "sleet"}
                history.append({"type": "function_call_output"} | result)
            cached = worker.requests[-1]
            for each in rig, replica:
                async with each.openai, each.anthropic:
                    await each.create("NOTES", input=[*history, TRIGGER], **body)
                assert QUESTION in each.prompt and extends(worker.requests[-1], cached)
                assert "Now Oslo." in each.prompt and "Old." not in each.prompt


async def test_a_reply_is_compacted_between_its_mcp_rounds(tmp_path):
    edits = [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 3000}}]
    body = {"model": "m", "max_tokens": 4000, "context_management": {"edits": edits}}
    async with rigged(tmp_path, mcp={"servers": {"ledger": LEDGER | {"attach": "always"}}}) as rig:
        rig.worker.respond = summarizing
        rig.worker.queue(
            call("record", entry="early " * 400),
            "NOTES",
            call("add", a=20, b=22),
            "It is 42.",
        )
        reply = await rig.anthropic.beta.messages.create(messages=[user("Work.")], **body)
        first, asked, resumed, last = rig.worker.requests
        assert kinds(reply.content) == ["compaction", "text"]
        assert kinds(reply.usage.iterations) == ["message", "compaction", "message", "message"]
        assert extends(asked, first) and "copies=1" in asked.text
        assert extends(last, resumed) and "early" not in last.text

        # The hidden round after the summary comes back, and the one before it does not.
        history = [user("Work."), assistant(reply.content), user("Sure?")]
        await rig.anthropic.beta.messages.create(messages=history, **body)
        assert extends(rig.worker.requests[-1], last)

        rig.worker.queue(call("record", entry="never"), "NOTES")
        response = await rig.create(input=[*items(1, 99), TRIGGER])
        assert kinds(response.output) == ["compaction"]
        await rig.create(call("record", entry="never"), "Done.", input="Once.")
        assert "copies=1" in rig.prompt


async def test_a_chat_upstream_of_unknown_context(tmp_path):
    """Only its refusals say what fits."""
    async with rigged(tmp_path, model={"context_length": 4000}) as inner:
        inner.worker.respond = summarizing
        upstream = {"name": "m", "workers": [f"{inner.url}/v1"], "protocol": "chat"}
        async with running_proxy({"models": [upstream]}) as url:
            rig = Rig(inner.worker, url)
            async with rig.openai, rig.anthropic:
                automatic = [{"type": "compaction"}]
                response = await rig.create(input=items(12, 600), context_management=automatic)
                assert kinds(response.output) == ["compaction", "message"]
                read = "".join(request.text for request in inner.worker.requests)
                assert all(f"page-{n:03}" in read for n in range(12)) and "NOTES" in rig.prompt
                await rig.create(input=items(12, 600), truncation="auto")
                assert "page-011" in rig.prompt and "page-000" not in rig.prompt


def test_the_stages_are_not_imported_at_the_start():
    code = "import sys, proxy.server.routes; sys.exit('proxy.edits' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
