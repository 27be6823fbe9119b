"""What is still wanted of a reply that is partly written.

An engine starts a grammar afresh at the first token that it generates. So there is a grammar for
the rest only where one could have started: in a thought, right after one, or in free text.
"""

from collections.abc import Iterable
from dataclasses import replace

import msgspec

from proxy.formats import Formats, ToolFormat
from proxy.grammar.reply import call_starts
from proxy.grammar.wanted import Wanted


def remainder(wanted: Wanted, formats: Formats, opening: str, output: str) -> Wanted | None:
    """What may follow `output` under a structural tag. None inside an answer or a call."""
    if wanted.start == "raw" or spells_the_thought(wanted, formats):
        return None
    answer = output
    if (reasoning := formats.reasoning) and wanted.start != "closed":
        closer = max(reasoning.closers, key=output.rfind)
        if closer not in output and reasoning.state(opening + output) == "open":
            start = wanted if wanted.start == "gated" else replace(wanted, start="open")
            return None if ends_inside(output, reasoning.closers) else start
        if closer in output:
            answer = output.partition(closer)[2]
        elif not output.strip() or ends_inside(output.lstrip(), reasoning.openers):
            return None if output.strip() else wanted
    if not answer.strip():
        return replace(wanted, start="closed" if answer == output else "gated")
    if (
        wanted.forced
        or wanted.answer
        or formats.wrapper
        or not isinstance(formats.tool, ToolFormat)
    ):
        return None
    starts = call_starts(formats.tool, [*(tool.name for tool in wanted.callees), *wanted.barred])
    if any(start in answer for start in starts) or ends_inside(answer, starts):
        return None
    return replace(wanted, start="closed", prefilled=True)


def spells_the_thought(wanted: Wanted, formats: Formats) -> bool:
    """A client that spells out the end of the thought has described the whole output."""
    answer, closers = wanted.answer, formats.reasoning.closers if formats.reasoning else ()
    if answer is None or answer.kind in ("json_schema", "json_object"):
        return False
    return any(closer in msgspec.json.encode(answer.value).decode() for closer in closers)


def ends_inside(text: str, markers: Iterable[str]) -> bool:
    return any(text.endswith(marker[:cut]) for marker in markers for cut in range(1, len(marker)))
