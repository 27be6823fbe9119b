"""From the command line to settings, and on to the command.

The server's modules are imported once the settings are good, so that a fault is reported at once.
"""

import signal
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from textwrap import fill
from typing import Any

import uvloop

from proxy.config.files import Versions, noting
from proxy.config.load import read_file, validate
from proxy.config.models import UNNAMED
from proxy.config.profile import with_profile
from proxy.config.settings import Settings
from proxy.config.slips import check_variables
from proxy.config.telemetry import LoggingSettings
from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.server import copies


def run(options: Namespace, argv: Sequence[str]) -> int:
    if options.command == "formats":
        _print_formats(_settings(options) if "config" in options else None)
        return 0
    if options.command == "verify" and options.url:
        if options.variants:
            raise ConfigError("--with does not go with --url, whose settings are its own")
        return _verify(None, options)
    if options.command is None:
        signal.signal(signal.SIGHUP, lambda *_: None)  # It must not kill a proxy that is starting.
    try:
        with noting({}) as files:
            settings = _settings(options)
    except ConfigError as error:
        if not copies.is_copy():
            raise
        return copies.report(error)
    from proxy.telemetry import logs

    quiet = LoggingSettings(level="error", format="console")
    logs.configure(quiet if options.command else settings.logging)
    try:
        match options.command:
            case "check":
                from proxy.cli.check import check

                return uvloop.run(check(settings))
            case "explain":
                from proxy.cli.explain import explain

                uvloop.run(explain(settings, options.request, options.api, options.output))
                return 0
            case "login" | "logout":
                from proxy.cli import login

                return uvloop.run(login.run(settings.mcp, options))
            case "verify":
                return _verify(settings, options)
        return _serve(settings, files, partial(_settings, options), argv)
    finally:
        logs.flush()


def _verify(settings: Settings | None, options: Namespace) -> int:
    from proxy.cli.verify.run import verify
    from proxy.cli.verify.servers import amend

    variants = {line: _settings(options, partial(amend, line)) for line in options.variants}
    return uvloop.run(verify(settings, variants, options))


def _serve(
    settings: Settings, files: Versions, load: Callable[[], Settings], argv: Sequence[str]
) -> int:
    from proxy.server import supervisor
    from proxy.server.sockets import bind
    from proxy.telemetry.export import exporting

    inherited = copies.inherited_socket()
    if not inherited and settings.server.workers > 1:
        uvloop.run(supervisor.supervise(settings, load, argv))
        return 0
    try:
        # Metrics are summed over the processes, so their supervisor sends them.
        with (
            inherited or bind(settings) as sock,
            exporting(settings.telemetry, metrics=not inherited),
        ):
            from proxy.server.process import serve
            from proxy.server.reload import Source
            from proxy.workers.transport.wakeups import Loop

            serving = serve(settings, Source(load, files), sock, supervised=bool(inherited))
            uvloop.run(serving, loop_factory=Loop)
    except ConfigError as error:
        if not inherited:
            raise
        return copies.report(error)
    return 0


def _settings(options: Namespace, change: Callable[[Json], Json] = dict) -> Settings:
    given = vars(options)
    path: Path | None = given.get("config")
    if path is None and "worker" not in given:
        path = Path("proxy.toml")
        if not path.exists():
            raise ConfigError("there is no proxy.toml here; pass --config FILE or --worker URL")
    values: dict[str, Any] = read_file(path) if path else {}
    own = {"model"} if options.command == "verify" else set()  # It picks one of the file's.
    if "worker" in given:
        if "models" in values:
            raise ConfigError(f"{path} has its own [[models]]; leave out --worker")
        model: dict[str, Any] = {k: given[k] for k in ("tokenizer", "protocol") if k in given}
        if "worker_key" in given:
            model["connection"] = {"api_key": options.worker_key}
        values["models"] = [
            model | {"name": given.get("model", UNNAMED), "workers": options.worker}
        ]
    elif "worker_key" in given:
        raise ConfigError("--worker-key goes with --worker; otherwise set connection.api_key")
    elif stray := given.keys() & {"model", "tokenizer", "protocol"} - own:
        raise ConfigError(f"--{min(stray)} goes with --worker; otherwise set it under [[models]]")
    settings = validate(change(values), path.parent if path else Path())
    # Flags win over the environment, which `validate` puts on top of the file.
    flags: dict[str, Any] = {key: given[key] for key in ("host", "port", "profile") if key in given}
    if not 0 <= flags.get("port", 0) <= 65535:
        raise ConfigError("--port must be from 0 to 65535")
    settings = settings.model_copy(update={"server": settings.server.model_copy(update=flags)})
    check_variables(settings)
    return with_profile(settings)


def _print_formats(settings: Settings | None) -> None:
    from proxy.formats import Registry

    kind = None
    for row in Registry(settings.formats if settings else None).rows():
        if row[0] != kind:
            print(f"{row[0]}_format:" if kind is None else f"\n{row[0]}_format:")
        kind, name, aliases, models = row
        print(f"  {name:<19} {models}")
        if aliases:
            print(
                fill(f"also: {aliases}", 100, initial_indent=" " * 22, subsequent_indent=" " * 28)
            )
