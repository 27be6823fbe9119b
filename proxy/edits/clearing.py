"""Takes old thoughts and tool results out of a history.

A client sends the whole history every time. Results are cleared as if that had happened at each
earlier turn that reached the trigger, so the prompt stays as it is until it reaches it again.
"""

from collections import deque
from dataclasses import dataclass, replace

from proxy.core.edits import ClearResults
from proxy.core.events import Clearance
from proxy.core.items import Call, Item, Result, Thought
from proxy.edits.scale import Weights, is_users, steps
from proxy.search.text import announced

CLEARED = "[This result was cleared to make room. Call the tool again if you need it.]"


def clear_thoughts(items: list[Item], keep: int, weights: Weights) -> Clearance:
    """Edits `items`. A turn is all that the assistant does between two messages of the user's."""
    turns: list[list[int]] = [[]]
    for at, item in enumerate(items):
        if is_users(item):
            turns.append([])
        elif isinstance(item, Thought):
            turns[-1].append(at)
    old = [*filter(None, turns)][:-keep]
    tokens = 0
    for at in (at for turn in old for at in turn):
        tokens += weights(items[at])
        items[at] = Thought("")  # A missing one would be put back from the memory of replies.
    return Clearance("thoughts", len(old), tokens)


@dataclass(slots=True)
class _Use:
    """A call with its result."""

    cleared: dict[int, Item]
    """What takes their places. Empty if they are spared."""
    tokens: int


def clear_results(items: list[Item], edit: ClearResults, most: int, weights: Weights) -> Clearance:
    """Edits `items`. A prompt of over `most` tokens triggers it, whatever the edit says."""
    most = min(most, edit.trigger) if edit.unit == "tokens" else most
    calls: dict[str, tuple[int, Call]] = {}
    latest: deque[_Use] = deque()
    old: list[_Use] = []
    size, gain, count, tokens = weights.total(()), 0, 0, 0
    for start, end in steps(items[:]):
        for at in range(start, end):
            size += weights(item := items[at])
            if isinstance(item, Call):
                calls[item.id] = at, item
            elif isinstance(item, Result) and item.call_id in calls:
                cleared = _cleared(*calls.pop(item.call_id), at, item, edit)
                saved = sum(weights(items[place]) - weights(x) for place, x in cleared.items())
                latest.append(_Use(cleared, saved))
        while len(latest) > edit.keep:
            if (use := latest.popleft()).cleared:
                old.append(use)
                gain += use.tokens
        many = edit.unit == "calls" and len(old) + len(latest) > edit.trigger
        if (many or size > most) and max(gain, 0) >= edit.at_least:
            for use in old:
                for place, item in use.cleared.items():
                    items[place] = item
            size, count, tokens = size - gain, count + len(old), tokens + gain
            old, gain = [], 0
    return Clearance("results", count, max(tokens, 0))


def _cleared(
    called_at: int, call: Call, at: int, result: Result, edit: ClearResults
) -> dict[int, Item]:
    # A search's result is the only place that defines the tools it found.
    if call.name in edit.spared or result.text == CLEARED or announced(result.text):
        return {}
    cleared: dict[int, Item] = {at: replace(result, text=CLEARED, media=())}
    if edit.arguments is True or call.name in (edit.arguments or ()):
        cleared[called_at] = replace(call, arguments="{}")
    return cleared
