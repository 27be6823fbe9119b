"""`proxy status`: ask a running proxy for its `/status`, and print that as tables."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence

from proxy.cli.running import RunningProxy
from proxy.core.errors import ConfigError
from proxy.core.request import Json


def status(options: Namespace) -> int:
    """1 if anything is down, or a reload stands refused."""
    proxy = RunningProxy.find(options)
    report = proxy.ask("/status")
    try:
        text = "\n".join(_lines(report))
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(f"what answers at {proxy.url} is not this proxy") from None
    print(json.dumps(report, indent=2) if options.json else text)
    workers = [worker for model in report["models"] for worker in model["workers"]]
    states = {each["state"] for each in (*report["models"], *workers, *report["mcp_servers"])}
    refused = report["reload"] and report["reload"]["error"]
    short = report["processes"] < report["configured_processes"]
    return 1 if states - {"ready", "up"} or refused or short else 0


def _lines(report: Json) -> Iterator[str]:
    running, wanted = report["processes"], report["configured_processes"]
    processes = f", {running} of {wanted} processes" if wanted > 1 else ""
    yield _plain(f"proxy {report['version']}, started {report['started_at']}{processes}")
    yield from _reload(report["reload"])
    models, workers = [], []
    for model in report["models"]:
        formats = model["tool_format"], model["reasoning_format"]
        loads = (f"{model[key]}/{model[f'max_{key}']}" for key in ("active", "queued"))
        models.append([model["name"], model["state"], *formats, *loads, model["error"]])
        for worker in model["workers"]:
            last = worker["last_error"] and "{at} {message}".format_map(worker["last_error"])
            cells = (worker[key] for key in ("state", "protocol", "active"))
            workers.append([worker["name"], model["name"], *cells, last])
    columns = "name", "state", "tools", "calls", "error"
    servers = [[server[key] for key in columns] for server in report["mcp_servers"]]
    yield from _table("MODEL,STATE,TOOL FORMAT,REASONING FORMAT,ACTIVE,QUEUED,ERROR", models)
    yield from _table("WORKER,MODEL,STATE,PROTOCOL,ACTIVE,LAST ERROR", workers)
    yield from _table("MCP SERVER,STATE,TOOLS,CALLS,ERROR", servers)


def _reload(reload: Json | None) -> Iterator[str]:
    if reload is None:
        yield "last reload: none"
        return
    yield _plain(f"last reload: {reload['outcome']} at {reload['at']}")
    yield from (f"  {_plain(line)}" for line in (reload["error"] or "").splitlines())
    if reload["needs_restart"]:
        yield _plain(f"  a restart is needed for {', '.join(reload['needs_restart'])}")


def _table(heads: str, rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if not rows:
        return
    cells = [heads.split(","), *(["-" if x is None else _plain(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield ""
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _plain(value: object) -> str:
    """An engine's words must not add lines, or steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in str(value))
