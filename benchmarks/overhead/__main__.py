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

import uvloop

from benchmarks.overhead import ceiling, measures, work
from benchmarks.overhead.servers import BASELINE, Bench, Server

Measure = Callable[[Server], Awaitable[float]]
SERVERS = "relay", "default", "tuned", "smg", "unflushed", "traced", "chat", "litellm", "mcp"
"""In the order of their turns, so that those compared run next to each other."""
_SETTLE = 20
"""Seconds. SMG returns freed memory only after a while."""
_MAIN = "default tuned unflushed smg"
_PEERS = "relay", "smg", "litellm"
_OTHERS = "traced chat litellm"
_COMPARED = ("default", "smg"), ("tuned", "smg"), ("unflushed", "smg"), ("default", "relay")
_CLOSE = "token, µs", "short, ms", "short, unstreamed, ms"
"""These races are closer than a shared machine's noise, so they are run three times as often."""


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
        *(
            (f"ten times the {what}, ratio", "default tuned", partial(ratio, small, large))
            for what, small, large in [
                (
                    "prompt",
                    *(
                        partial(measures.turn, size=n, tools=0, fresh=True)
                        for n in (40_000, 454_000)
                    ),
                ),
                ("tools", *(partial(measures.turn, size=2000, tools=n) for n in (20, 200))),
                ("output", *(partial(total, s, 4) for s in (work.RUSH, work.LONG_RUSH))),
                ("streams", *(partial(total, work.SLOW, n) for n in (64, 640))),
            ]
        ),
    ]


async def total(script: work.Script, streams: int, server: Server) -> float:
    bodies = [work.request(script) for _ in range(streams)]
    return await measures.cpu_each(server, script, bodies, streams) * streams


async def ratio(small: Measure, large: Measure, server: Server) -> float:
    return await large(server) / await small(server)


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


async def in_turns(measure: Measure, servers: list[Server], runs: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {server.label: [] for server in servers}
    for _ in range(runs):
        for server in servers:
            figures[server.label].append(await measure(server))
    return figures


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
        async with AsyncExitStack() as stack:
            starts = map(bench.running, labels(options.servers))
            servers = [await stack.enter_async_context(start) for start in starts]
            show("start, s", {server.label: [server.start_seconds] for server in servers})
            await asyncio.sleep(0 if options.only else _SETTLE)
            show("idle, MiB", {s.label: [s.memory()] for s in servers if s.name != "mcp"})
            for server in servers:
                await measures.short(server, 100)
            for title, names, measure in rows(bench):
                taking = [s for s in servers if s.name in names.split() and wanted(title)]
                if taking:
                    runs = options.runs * (3 if title in _CLOSE else 1)
                    show(title, await in_turns(measure, taking, runs))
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
