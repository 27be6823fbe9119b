"""`GET /status`: what the proxy is doing now. It asks no worker, and waits for none."""

import time
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version

from proxy.api.openai import error_body
from proxy.api.operation import Incoming, Operation
from proxy.app.gateway import Gateway
from proxy.app.served import ServedModel
from proxy.core.errors import Forbidden
from proxy.core.request import Json
from proxy.mcp.connection import Connection
from proxy.server import copies
from proxy.workers import Pool
from proxy.workers.worker import Worker

_SUMMED = {"active", "queued", "max_active", "max_queued", "calls", "processes"}
_WELL = {"ready", "up"}


@dataclass(frozen=True, slots=True)
class Reload:
    time: float
    error: str | None
    needs_restart: list[str]


@dataclass(slots=True)
class History:
    started: float = field(default_factory=time.time)
    reload: Reload | None = None


def history(gateway: Gateway) -> History:
    return gateway.parts.keep("history", History)


def operation(gateway: Gateway) -> Operation:
    history(gateway)  # Each generation must hold it, or it would end with the one before.

    async def status(incoming: Incoming) -> Json:
        if incoming.caller.models is not None or incoming.caller.mcp_servers is not None:
            raise Forbidden("The status names every model and MCP server; use a key that has all.")
        report = snapshot(gateway)
        for other in await copies.ask_the_others():
            report = _merge(report, other)
        return report

    return Operation("GET", "/status", status, error_body)


def snapshot(gateway: Gateway) -> Json:
    """The state of this process."""
    past = history(gateway)
    reload = past.reload and {
        "at": _date(past.reload.time),
        "outcome": "refused" if past.reload.error else "applied",
        "error": past.reload.error,
        "needs_restart": past.reload.needs_restart,
    }
    return {
        "version": _version(),
        "started_at": _date(past.started),
        "processes": 1,
        "configured_processes": gateway.settings.server.workers,
        "models": [_model(model, gateway.pools(model)) for model in gateway.opened],
        "mcp_servers": [_server(each) for each in gateway.parts.of(Connection)],
        "reload": reload,
    }


def _model(model: ServedModel, pools: list[Pool]) -> Json:
    loads = Counter[str]()
    for worker in (worker for each in pools for worker in each.workers):
        loads[worker.key] += worker.load
    pool, limits, backend = model.pool, model.settings.pool, model.backend
    waiting = "loading" if pool.ready else "waiting for workers"
    tool, reasoning = (
        (model.formats.tool, model.formats.reasoning) if model.formats else (None,) * 2
    )
    unread = None if not model.formats and not backend else "upstream" if _chat(model) else "none"
    return {
        "name": model.settings.name,
        "aliases": [name for name in model.names if name != model.settings.name],
        "state": "ready" if model.ready else "failed" if model.error else waiting,
        "error": model.error,
        "tool_format": tool.name if tool else unread,
        "reasoning_format": reasoning.name if reasoning else unread,
        "context_length": backend.facts.context_length if backend else None,
        "active": loads.total(),
        "max_active": limits.max_active,
        "queued": sum(each.queued for each in pools),
        "max_queued": limits.max_queued,
        "workers": [_worker(worker, loads[worker.key]) for worker in pool.workers],
    }


def _chat(model: ServedModel) -> bool:
    return model.backend is not None and model.backend.facts.chat


def _worker(worker: Worker, load: int) -> Json:
    out = "wrong model" if worker.mismatched else "down" if worker.checked else "not checked yet"
    last = worker.last_error
    return {
        "name": worker.key,
        "state": "up" if worker.error is None else out,
        "protocol": worker.info.protocol if worker.error is None else None,
        "active": load,
        "last_error": last and {"at": _date(last[0]), "message": last[1]},
    }


def _server(connection: Connection) -> Json:
    tried = connection.tried.is_set()
    return {
        "name": connection.server.label,
        "state": "starting" if not tried else "down" if connection.error else "up",
        "error": connection.error if tried else None,
        "tools": len(connection.tools),
        "calls": connection.calls,
    }


def _merge(ours: Json, theirs: Json) -> Json:
    """Two processes as one: loads add up, and the worse state and the later error show."""
    sound = ours.get("state") in _WELL
    merged = ours | theirs if sound and theirs["state"] not in _WELL else theirs | ours
    for key in ours.keys() & theirs.keys():
        if key in _SUMMED:
            merged[key] = ours[key] + theirs[key]
        elif key in ("models", "workers", "mcp_servers"):
            named = {each["name"]: each for each in ours[key]}
            for each in theirs[key]:
                known = named.get(each["name"])
                named[each["name"]] = _merge(known, each) if known else each
            merged[key] = list(named.values())
        elif key in ("last_error", "reload"):
            both = filter(None, (ours[key], theirs[key]))
            merged[key] = max(both, key=lambda x: (bool(x.get("error")), x["at"]), default=None)
        elif key == "started_at":
            merged[key] = min(ours[key], theirs[key])
    return merged


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@cache
def _version() -> str:
    return version("llm-edge-proxy")
