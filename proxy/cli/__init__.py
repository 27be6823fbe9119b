"""The `proxy` command. Imports are late, so that `--help` is quick."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from io import TextIOWrapper
from pathlib import Path

from proxy.core.errors import ConfigError

_EXAMPLES = """examples:
  proxy --config proxy.toml
  proxy --worker grpc://127.0.0.1:50051
  proxy check --config proxy.toml
  proxy explain request.json --output raw.txt

A variable such as PROXY_SERVER__PORT=9000 overrides a key of the file."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its own lines would break a JSON log.
    if isinstance(sys.stdout, TextIOWrapper):  # A prompt may hold what the locale cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "demo":
            from proxy.cli import demo

            return demo.run(getattr(options, "model", None), getattr(options, "port", None))
        from proxy.cli import commands

        return commands.run(options, argv)
    except ConfigError as error:
        print("proxy:", str(error).replace("\n", "\n       "), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would fail again as it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    # Without defaults, an option means the same before a command and after it.
    source = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    add = source.add_argument
    add("-c", "--config", type=Path, metavar="FILE", help="the configuration (default: proxy.toml)")
    add(
        "--worker",
        action="append",
        metavar="URL",
        help="serve this worker with no file; repeatable",
    )
    add("--model", metavar="NAME", help="with --worker: the name to serve (default: the worker's)")
    add(
        "--tokenizer",
        metavar="ID",
        help="with --worker: a hub id or folder (default: the worker's)",
    )
    add("--protocol", metavar="NAME", help="with --worker: vllm, sglang, chat, ... (default: auto)")
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, help="the port to listen on (default: 8080)")

    parser = argparse.ArgumentParser(
        "proxy",
        description="Reasoning, tool calls, structured output and MCP tools for any open model.\n"
        "Without a command, it serves.",
        epilog=_EXAMPLES,
        parents=[source],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"proxy {version('llm-edge-proxy')}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")

    def command(
        name: str, summary: str, *parents: argparse.ArgumentParser
    ) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, parents=parents)

    command("check", "validate the configuration, and reach each worker and MCP server", source)
    add = command(
        "explain", "show a request's prompt and grammar, without a worker", source
    ).add_argument
    add("request", type=Path, help="a file that holds the request's JSON body")
    add("--output", type=Path, metavar="FILE", help="raw model output, to show how it is read")
    apis = ["chat", "completions", "responses", "messages"]
    add("--api", choices=apis, help="the request's API (default: told from its fields)")
    add = command("formats", "list the tool-call and reasoning formats").add_argument
    add("-c", "--config", type=Path, metavar="FILE", default=argparse.SUPPRESS, help="add its own")
    add = command("demo", "run a tiny model on this CPU, with a real MCP tool").add_argument
    add("--model", metavar="ID", default=argparse.SUPPRESS, help="a hub id or folder to run")
    add("--port", type=int, default=argparse.SUPPRESS, help="the port to listen on")
    return parser
