"""Leaves the oldest turns out of a history that does not fit.

A cut loses the engine's cache, so each one frees a third of the room, and stands for as long as the
rest fits. Instructions, the message that the model is working on, and the last step always stay.
"""

from collections.abc import Sequence
from itertools import accumulate

from proxy.core.edits import is_instruction
from proxy.core.items import Item
from proxy.edits.scale import Weights, is_users, steps


def truncate(items: Sequence[Item], most: int, weights: Weights) -> list[Item]:
    sizes = [*accumulate(map(weights, items), initial=weights.total(()))]
    freed = [*accumulate((0 if is_instruction(x) else weights(x) for x in items), initial=0)]
    starts = {start for start, _ in steps(items)}
    cut, asked = 0, -1
    pinned: list[Item] = []
    for start, end in steps(items):
        asked = next((at for at in reversed(range(start, end)) if is_users(items[at])), asked)
        last = max(start, asked)
        if sizes[end] - freed[cut] + sum(map(weights, pinned)) <= most:
            continue
        while cut < last:
            cut += 1
            # Templates want the user to speak first, so a cut falls inside the last turn only.
            inside = cut > asked
            pinned = [items[asked]] if inside and asked >= 0 else []
            size = sizes[end] - freed[cut] + sum(map(weights, pinned))
            if size <= most * 2 // 3 and (cut in starts if inside else is_users(items[cut])):
                break
    return [*filter(is_instruction, items[:cut]), *pinned, *items[cut:]]
