"""Blank lines: the model's own are kept, and the one between two rounds is added where needed."""

from proxy import TextDelta
from tests.api.rig import LEDGER, rigged, think
from tests.harness import ASK, call


class Lines:
    """Gives each blank line a delta of its own, as a vocabulary with such a token does."""

    def feed(self, events):
        return [TextDelta("\n\n") if event == TextDelta("¶") else event for event in events]

    def finish(self):
        return []


async def lines(request, call_next):
    return (await call_next(request)).pipe(Lines())


async def texts(rig, *replies):
    """The texts of one script on each API."""
    rig.worker.queue(*replies)
    chat = await rig.openai.chat.completions.create(model="m", messages=ASK)
    response, message = await rig.response(*replies), await rig.message(*replies)
    return (
        [chat.choices[0].message.content],
        [item.content[0].text for item in response.output if item.type == "message"],
        [block.text for block in message.content if block.type == "text"],
    )


async def test_a_models_own_blank_line_is_no_signal(tmp_path):
    async with rigged(tmp_path, plugins=[{"use": f"{__name__}:lines"}]) as rig:
        assert await texts(rig, think("Hm.") + "¶") == (["\n\n"],) * 3


async def test_a_blank_line_parts_two_rounds_only_within_one_text(tmp_path):
    first = "Looking." + call("unknown")
    async with rigged(tmp_path, mcp={"servers": {"ledger": LEDGER}}) as rig:
        joined, parted = ["Looking.\n\nDone."], ["Looking.", "Done."]
        assert await texts(rig, first, "Done.") == (joined, parted, joined)
        assert await texts(rig, first, think("Hm.") + "Done.") == (joined, parted, parted)
