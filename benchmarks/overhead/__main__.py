"""Runs the servers in turns against one worker, and prints medians and ratios as Markdown."""

import argparse
import asyncio
import resource
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import uvloop

from benchmarks.overhead import ceiling, measures, work
from benchmarks.overhead.servers import BASELINE, Bench, Server
from benchmarks.overhead.turns import SERVERS, in_turns, show, show_head

Measure = Callable[[Server], Awaitable[float]]
_SETTLE = 20
"""Seconds. SMG returns freed memory only after a while."""
_MAIN = "default tuned unflushed smg"
_PEERS = "relay", "smg", "litellm"
_OTHERS = "traced chat litellm"


def rows(bench: Bench) -> list[tuple[str, str, int, Measure]]:
    """A title, the servers that take part, their turns in each run, and the measure. A short turn
    is hardly noisier than a long one, so there are many."""
    token = partial(measures.token, bench=bench)
    return [
        ("agent turn, ms", f"{_MAIN} {_OTHERS}", 8, measures.turn),
        ("agent turn, all new, ms", _MAIN, 8, partial(measures.turn, fresh=True)),
        ("token, µs", f"{_MAIN} relay", 4, token),
        ("token, others, µs", _OTHERS, 2, token),
        ("short, ms", f"{_MAIN} relay traced chat", 16, measures.short),
        ("short, LiteLLM, ms", "litellm", 1, measures.short),
        ("short, unstreamed, ms", _MAIN, 16, partial(measures.short, stream=False)),
        ("gap growth, ms", _MAIN, 1, measures.gap_growth),
        ("first token added, ms", _MAIN, 30, partial(measures.first_token, bench=bench)),
        ("MCP round, ms", "mcp", 12, measures.mcp_round),
    ]


def scales() -> list[tuple[str, int, Measure, Measure]]:
    """What grows tenfold, the turns in each run, and the measures before and after."""
    prompt = partial(measures.turn, tools=0, fresh=True)
    tools = partial(measures.turn, size=2000)
    return [
        ("prompt", 6, partial(prompt, size=40_000), partial(prompt, size=454_000)),
        ("tools", 6, partial(tools, tools=20), partial(tools, tools=200)),
        ("output", 2, partial(total, work.RUSH, 4), partial(total, work.LONG_RUSH, 4)),
        ("streams", 2, partial(total, work.SLOW, 64), partial(total, work.SLOW, 640)),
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

    figures: dict[str, dict[str, list[Any]]] = {}

    async def race(servers: list[Server], last: bool) -> None:
        async def add(title: str, names: str, turns: int, measure: Callable[..., Any]) -> bool:
            if chosen := {s.label: s for s in servers if s.name in names.split() and wanted(title)}:
                figures[title] = await in_turns(measure, chosen, turns, figures.get(title))
            return last and bool(chosen)

        if last:
            await asyncio.sleep(_SETTLE if wanted("idle") else 0)
            show("idle, MiB", {s.label: [s.memory()] for s in servers if s.name != "mcp"})
        for server in servers:
            await measures.short(server, 100)
        for title, names, turns, measure in rows(bench):
            if await add(title, names, turns, measure):
                show(title, figures[title])
        for what, turns, small, large in scales():
            title = f"ten times the {what}"
            if await add(title, "default tuned", turns, partial(both, small, large)):
                show_scale(title, figures[title])

    show_head()
    async with bench.running_worker():
        if wanted("start"):
            starting = {label: label for label in labels(options.servers) if label != "litellm"}
            show("start, s", await in_turns(partial(start, bench), starting, 3 * options.runs))
        # Two processes of one version can differ by a few percent, so each run has its own.
        for left in reversed(range(options.runs)):
            async with AsyncExitStack() as stack:
                starts = map(bench.running, labels(options.servers))
                await race([await stack.enter_async_context(each) for each in starts], not left)
        # Memory is measured on new processes, which have no freed pages to reuse.
        names = [name for name in options.servers if name in _MAIN.split()]
        sizes = {}
        for label in labels(names) if wanted("open stream") else ():
            async with bench.running(label) as server:
                sizes[label] = [await measures.open_stream(server)]
        if sizes:
            show("open stream, KB", sizes)
    if wanted("ceiling"):
        await ceiling.show(bench, [*labels(names)])
    async with bench.running_worker():
        for label in labels(sorted({"default", "tuned"} & {*names})) if wanted("soak") else ():
            async with bench.running(label) as server:
                after = ", ".join(f"{size:.1f}" for size in await measures.soak(server))
                print(f"\n{label}, MiB after each 10,000 requests: {after}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, default=Path(".venv-bench/bin"), help="their folder")
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--only", nargs="+", help="the rows whose titles start so, soak or ceiling")
    parser.add_argument("--runs", type=int, default=3, help="how often the servers start anew")
    parser.add_argument("--baseline", type=Path, help="another checkout, to run beside this one")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / ".venv/bin/python").exists():
        parser.error(f"--baseline: run `make .venv/installed` in {options.baseline} first")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with TemporaryDirectory() as folder:
        uvloop.run(run(Bench(Path(folder), options.peers, options.baseline), options))


main()
