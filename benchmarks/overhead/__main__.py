"""Runs the servers in turns against one worker, and prints medians and ratios as Markdown."""

import argparse
import asyncio
import resource
import statistics
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import uvloop

from benchmarks.overhead import ceiling, measures, work
from benchmarks.overhead.servers import BASELINE, Bench, Server

S = TypeVar("S")
T = TypeVar("T")
Measure = Callable[[Server], Awaitable[float]]
SERVERS = "relay", "default", "tuned", "smg", "unflushed", "traced", "chat", "litellm", "mcp"
"""In the order of their turns, so that those compared run next to each other."""
_SETTLE = 20
"""Seconds. SMG returns freed memory only after a while."""
_MAIN = "default tuned unflushed smg"
_PEERS = "relay", "smg", "litellm"
_OTHERS = "traced chat litellm"
_COMPARED = ("default", "smg"), ("tuned", "smg"), ("unflushed", "smg"), ("default", "relay")
_MORE = {
    "agent turn, ms": 5,
    "agent turn, all new, ms": 3,
    "token, µs": 3,
    "short, ms": 5,
    "short, unstreamed, ms": 5,
    "first token added, ms": 7,
    "MCP round, ms": 7,
}
"""These races are closer than a shared machine's noise, so they are run so many times as often."""


def rows(bench: Bench) -> list[tuple[str, str, Measure]]:
    """A title, the servers that take part, and the measure."""
    token = partial(measures.token, bench=bench)
    return [
        ("agent turn, ms", f"{_MAIN} {_OTHERS}", measures.turn),
        ("agent turn, all new, ms", _MAIN, partial(measures.turn, fresh=True)),
        ("token, µs", f"{_MAIN} relay", token),
        ("token, others, µs", _OTHERS, token),
        ("short, ms", f"{_MAIN} relay", measures.short),
        ("short, others, ms", _OTHERS, measures.short),
        ("short, unstreamed, ms", _MAIN, partial(measures.short, stream=False)),
        ("gap growth, ms", _MAIN, measures.gap_growth),
        ("first token added, ms", _MAIN, partial(measures.first_token, bench=bench)),
        ("MCP round, ms", "mcp", measures.mcp_round),
    ]


def scales() -> list[tuple[str, Measure, Measure]]:
    """What grows tenfold, and the measures before and after."""
    prompt = partial(measures.turn, tools=0, fresh=True)
    tools = partial(measures.turn, size=2000)
    return [
        ("prompt", partial(prompt, size=40_000), partial(prompt, size=454_000)),
        ("tools", partial(tools, tools=20), partial(tools, tools=200)),
        ("output", partial(total, work.RUSH, 4), partial(total, work.LONG_RUSH, 4)),
        ("streams", partial(total, work.SLOW, 64), partial(total, work.SLOW, 640)),
    ]


async def total(script: work.Script, streams: int, server: Server) -> float:
    bodies = [work.request(script) for _ in range(streams)]
    return await measures.cpu_each(server, script, bodies, streams) * streams * 1e3


async def both(small: Measure, large: Measure, server: Server) -> tuple[float, float]:
    return await small(server), await large(server)


def show_scale(title: str, runs: Mapping[str, Sequence[tuple[float, float]]]) -> None:
    """A server that gets cheaper at the small size has a higher ratio, so the cost is shown too."""
    show(f"{title}, ms", {label: [large for _, large in each] for label, each in runs.items()})
    show(f"{title}, ratio", {label: [b / a for a, b in each] for label, each in runs.items()})


def show(title: str, runs: Mapping[str, Sequence[float]]) -> None:
    """Each server's median, and the median and range of the ratios within a turn."""

    def line(heading: str, suffix: str, pairs: Iterable[tuple[str, str]]) -> None:
        figures = (runs.get(name + suffix) for name in SERVERS)
        cells = [f"{statistics.median(each):.3g}" if each else "" for each in figures]
        ratios = []
        for ours, peer in pairs:
            if runs.keys() >= {ours, peer} and min(runs[peer]) > 0:
                each = sorted(a / b for a, b in zip(runs[ours], runs[peer], strict=True))
                spread = f" ({each[0]:.2f} to {each[-1]:.2f})" * (len(each) > 1)
                other = "baseline" if suffix else peer
                ratios.append(f"{ours}/{other} {statistics.median(each):.2f}{spread}")
        print("|", " | ".join([heading, *cells, ", ".join(ratios)]), "|", flush=True)

    line(title, "", _COMPARED)
    if any(label.endswith(BASELINE) for label in runs):
        line(f"{title}, baseline", BASELINE, ((name, name + BASELINE) for name in SERVERS))


async def in_turns(
    measure: Callable[[S], Awaitable[T]], servers: Mapping[str, S], runs: int
) -> dict[str, list[T]]:
    """Every second turn goes backwards, so that no server always follows the same one."""
    figures: dict[str, list[T]] = {label: [] for label in servers}
    for turn in range(runs):
        for label in reversed(figures) if turn % 2 else figures:
            figures[label].append(await measure(servers[label]))
    return figures


async def start(bench: Bench, label: str) -> float:
    async with bench.running(label) as server:
        return server.start_seconds


async def run(bench: Bench, options: argparse.Namespace) -> None:
    def wanted(title: str) -> bool:
        return not options.only or any(title.startswith(word) for word in options.only)

    def labels(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            yield name
            if bench.baseline and name not in _PEERS:
                yield name + BASELINE

    print("| |", " | ".join(SERVERS), "| ratios |\n" + "|---" * (len(SERVERS) + 2) + "|")
    async with bench.running_worker():
        if wanted("start"):
            starting = {label: label for label in labels(options.servers) if label != "litellm"}
            show("start, s", await in_turns(partial(start, bench), starting, 3 * options.runs))
        async with AsyncExitStack() as stack:
            starts = map(bench.running, labels(options.servers))
            servers = [await stack.enter_async_context(each) for each in starts]
            await asyncio.sleep(_SETTLE if wanted("idle") else 0)
            show("idle, MiB", {s.label: [s.memory()] for s in servers if s.name != "mcp"})
            for server in servers:
                await measures.short(server, 100)

            def taking(title: str, names: str) -> dict[str, Server]:
                return {s.label: s for s in servers if s.name in names.split() and wanted(title)}

            for title, names, measure in rows(bench):
                if chosen := taking(title, names):
                    runs = options.runs * _MORE.get(title, 1)
                    show(title, await in_turns(measure, chosen, runs))
            for what, small, large in scales():
                if chosen := taking(title := f"ten times the {what}", "default tuned"):
                    pair = partial(both, small, large)
                    show_scale(title, await in_turns(pair, chosen, options.runs))
        # Memory is measured on new processes, which have no freed pages to reuse.
        names = [name for name in options.servers if name in _MAIN.split()]
        sizes = {}
        for label in labels(names) if wanted("open stream") else ():
            async with bench.running(label) as server:
                sizes[label] = [await measures.open_stream(server)]
        if sizes:
            show("open stream, KB", sizes)
        for label in labels(sorted({"default", "tuned"} & {*names})) if wanted("soak") else ():
            async with bench.running(label) as server:
                after = ", ".join(f"{size:.1f}" for size in await measures.soak(server))
                print(f"\n{label}, MiB after each 10,000 requests: {after}", flush=True)
    if wanted("ceiling"):
        await ceiling.show(bench, [*labels(names)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".venv-bench/bin"), help="their folder")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--only", nargs="+", help="the rows whose titles start so, soak or ceiling")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--baseline", type=Path, help="another checkout, to run beside this one")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / ".venv/bin/python").exists():
        parser.error(f"--baseline: run `make .venv/installed` in {options.baseline} first")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with TemporaryDirectory() as folder:
        uvloop.run(run(Bench(Path(folder), options.peers, options.baseline), options))


main()
