"""From the command line to settings, and on to the command."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import uvloop

from proxy.app import process, supervisor
from proxy.app.served import UNNAMED
from proxy.app.server import bind
from proxy.cli.check import check
from proxy.cli.explain import explain
from proxy.config.formats import FormatsSettings
from proxy.config.load import read_file, validate
from proxy.config.settings import Settings
from proxy.config.telemetry import LoggingSettings
from proxy.core.errors import ConfigError
from proxy.formats import Registry
from proxy.telemetry import logs
from proxy.telemetry.export import exporting


def run(options: Namespace, argv: Sequence[str]) -> int:
    if options.command is not None:
        logs.configure(LoggingSettings(level="error", format="console"))
    try:
        match options.command:
            case "formats":
                declared = _settings(options).formats if "config" in options else FormatsSettings()
                _print_formats(Registry(declared))
            case "check":
                return uvloop.run(check(_settings(options)))
            case "explain":
                settings = _settings(options)
                uvloop.run(explain(settings, options.request, options.api, options.output))
            case _:
                return _serve(_settings(options), argv)
        return 0
    finally:
        logs.flush()


def _serve(settings: Settings, argv: Sequence[str]) -> int:
    logs.configure(settings.logging)
    if inherited := supervisor.inherited_socket():
        try:
            with exporting(settings.telemetry, metrics=False):
                uvloop.run(process.serve(settings, inherited, supervised=True))
        except ConfigError as error:
            supervisor.report(error)
            return 2
    elif settings.server.workers > 1:
        uvloop.run(supervisor.supervise(settings, argv))
    else:
        with bind(settings) as sock, exporting(settings.telemetry):
            uvloop.run(process.serve(settings, sock))
    return 0


def _settings(options: Namespace) -> Settings:
    given = vars(options)
    path: Path | None = given.get("config")
    if path is None and "worker" not in given:
        path = Path("proxy.toml")
        if not path.exists():
            raise ConfigError("there is no proxy.toml here; pass --config FILE or --worker URL")
    values: dict[str, Any] = read_file(path) if path else {}
    if "worker" in given:
        if "models" in values:
            raise ConfigError(f"{path} has its own [[models]]; leave out --worker")
        model = {key: given[key] for key in ("tokenizer", "protocol") if key in given}
        values["models"] = [
            model | {"name": given.get("model", UNNAMED), "workers": options.worker}
        ]
    elif stray := given.keys() & {"model", "tokenizer", "protocol"}:
        raise ConfigError(f"--{min(stray)} goes with --worker; otherwise set it under [[models]]")
    settings = validate(values, path.parent if path else Path())
    # Flags win over the environment, which `validate` puts on top of the file.
    flags: dict[str, Any] = {key: given[key] for key in ("host", "port") if key in given}
    if not 0 <= flags.get("port", 0) <= 65535:
        raise ConfigError("--port must be from 0 to 65535")
    return settings.model_copy(update={"server": settings.server.model_copy(update=flags)})


def _print_formats(registry: Registry) -> None:
    rows = list(registry.rows())
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    for row in rows:
        print(
            *(cell.ljust(width) for cell, width in zip(row, widths, strict=False)),
            row[-1],
            sep="  ",
        )
