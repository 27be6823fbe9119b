"""Servers take turns at a measure, since the machine's speed varies, and are compared in each."""

import statistics
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from benchmarks.overhead.servers import BASELINE

S = TypeVar("S")
T = TypeVar("T")
SERVERS = "relay", "default", "tuned", "smg", "unflushed", "traced", "chat", "litellm", "mcp"
"""In the order of their turns, so that those compared run next to each other."""
_COMPARED = ("default", "smg"), ("tuned", "smg"), ("unflushed", "smg"), ("default", "relay")


async def in_turns(
    measure: Callable[[S], Awaitable[T]],
    servers: Mapping[str, S],
    turns: int,
    earlier: dict[str, list[T]] | None = None,
) -> dict[str, list[T]]:
    """Every second turn goes backwards, so that no server always follows the same one."""
    figures = earlier or {label: [] for label in servers}
    for _ in range(turns):
        backwards = min(map(len, figures.values()), default=0) % 2
        for label in reversed(figures) if backwards else figures:
            figures[label].append(await measure(servers[label]))
    return figures


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    if min(theirs) <= 0:  # It is a difference, and within the noise.
        return f"{statistics.median(ours) - statistics.median(theirs):+.2g} as a difference"
    each = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    spread = f" ({each[len(each) // 4]:.2f} to {each[~(len(each) // 4)]:.2f})"
    return f"{statistics.median(each):.2f}{spread * (len(each) > 1)}"


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def show_head() -> None:
    print("| |", " | ".join(SERVERS), "| ratios |\n" + "|---" * (len(SERVERS) + 2) + "|")


def show(title: str, runs: Mapping[str, Sequence[float]]) -> None:
    """Each server's median, and the median and the middle half of the ratios within a turn."""

    def line(heading: str, suffix: str, pairs: Iterable[tuple[str, str]]) -> None:
        figures = (runs.get(name + suffix) for name in SERVERS)
        cells = [_figure(statistics.median(each)) if each else "" for each in figures]
        ratios = []
        for ours, peer in pairs:
            if runs.keys() >= {ours, peer}:
                other = "baseline" if suffix else peer
                ratios.append(f"{ours}/{other} {_ratio(runs[ours], runs[peer])}")
        print("|", " | ".join([heading, *cells, ", ".join(ratios)]), "|", flush=True)

    line(title, "", _COMPARED)
    if any(label.endswith(BASELINE) for label in runs):
        line(f"{title}, baseline", BASELINE, ((name, name + BASELINE) for name in SERVERS))
