"""`proxy status`: ask a running proxy for its `/status`, and print that as tables."""

import json
import ssl
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx2

from proxy.config.load import read_file, validate
from proxy.config.mcp import check_header_value, check_url
from proxy.config.server import ServerSettings
from proxy.config.text import expand
from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.server.guard import keys

_SECONDS = 15
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_ANY_MODEL = {"name": "any", "workers": ["http://127.0.0.1"]}


def status(options: Namespace) -> int:
    """1 if anything is down, or a reload stands refused."""
    url, key, trust = _target(options)
    report = _fetch(url, key, trust)
    try:
        text = "\n".join(_lines(report))
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(f"what answers at {url} is not this proxy") from None
    print(json.dumps(report, indent=2) if options.json else text)
    workers = [worker for model in report["models"] for worker in model["workers"]]
    states = {each["state"] for each in (*report["models"], *workers, *report["mcp_servers"])}
    refused = report["reload"] and report["reload"]["error"]
    short = report["processes"] < report["configured_processes"]
    return 1 if states - {"ready", "up"} or refused or short else 0


def _target(options: Namespace) -> tuple[str, str | None, ssl.SSLContext | bool]:
    key = expand(options.key)
    if options.url:  # The configuration's keys go to no other address than its own.
        try:
            return check_url(options.url).rstrip("/").removesuffix("/v1"), key, True
        except ValueError as error:
            raise ConfigError(f"--url {error}") from None
    try:
        server, usual = _server(vars(options))
        key = key or usual
    except ConfigError as error:
        raise ConfigError(f"{error}\nto do without the file, pass --url and --key") from None
    host = _LOOPBACK.get(server.host, server.host)
    address = f"[{host}]:{server.port}" if ":" in host else f"{host}:{server.port}"
    if server.cert_file is None:
        return f"http://{address}", key, True
    # The certificate seldom names loopback, so this very certificate is trusted under any name.
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.check_hostname = False
    trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        trust.load_verify_locations(server.cert_file)
    except OSError:
        raise ConfigError("server.cert_file must be a PEM certificate") from None
    return f"https://{address}", key, trust


def _server(given: dict[str, Any]) -> tuple[ServerSettings, str | None]:
    """Where the proxy listens, and a key that may see its status. No more of the file is checked,
    since a fault in the rest may be just what is being looked for."""
    path = given.get("config", Path("proxy.toml"))
    values = read_file(path) if "config" in given or path.exists() else {}
    tables = {"server": values.get("server", {}), "models": [_ANY_MODEL]}
    settings = validate(tables, path.parent)
    if not (key := next(keys(settings.server), None)) and not given["key"]:
        callers = values["callers"] if isinstance(values.get("callers"), list) else []
        free = [x for x in callers if isinstance(x, dict) and not {"models", "mcp_servers"} & {*x}]
        named = validate(tables | {"callers": free[:1]}, path.parent).callers
        key = next((key for caller in named for key in keys(caller)), None)
    flags: dict[str, Any] = {name: given[name] for name in ("host", "port") if name in given}
    return settings.server.model_copy(update=flags), key


def _fetch(url: str, key: str | None, trust: ssl.SSLContext | bool) -> Any:
    try:
        headers = {"authorization": f"Bearer {check_header_value(key)}"} if key else {}
    except ValueError:
        raise ConfigError("--key should be one line of ASCII text") from None
    if "@" in url:
        raise ConfigError("--url takes no credentials; pass --key")
    try:
        with httpx2.Client(verify=trust, trust_env=False, timeout=_SECONDS) as client:
            reply = client.get(f"{url}/status", headers=headers)
    except (httpx2.HTTPError, httpx2.InvalidURL, OverflowError) as error:
        raise ConfigError(f"no proxy answers at {url}: {error or type(error).__name__}") from None
    if reply.status_code in (401, 403):
        raise ConfigError(
            f"{url} refused ({reply.status_code}); pass --key, with a key that may use all"
        )
    try:
        return reply.raise_for_status().json()
    except (httpx2.HTTPError, ValueError):
        raise ConfigError(f"{url}/status gave no report (status {reply.status_code})") from None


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
