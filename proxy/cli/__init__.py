"""The `proxy` command. Imports are late, so that `--help` is quick."""

import argparse
import gc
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
  proxy status --config proxy.toml
  proxy connect codex
  proxy explain request.json --output raw.txt
  proxy verify --config proxy.toml --against http://127.0.0.1:8000

A variable such as PROXY_SERVER__PORT=9000 overrides a key of the file."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    options = _parser().parse_args(argv)
    gc.set_threshold(200_000)  # Imports make about this many objects, and leave few cycles.
    tune_grpcio()
    if isinstance(sys.stdout, TextIOWrapper):  # A prompt may hold what the locale cannot show.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "demo":
            from proxy.cli import demo

            return demo.run(getattr(options, "model", None), getattr(options, "port", None))
        if options.command == "status":
            from proxy.cli.status import status

            return status(options)
        if options.command == "connect":
            from proxy.cli.connect import connect

            return connect(options)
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


def tune_grpcio() -> None:
    """It reads its settings from the environment, once for the whole process."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its own lines would break a JSON log.
    # Without the event engine, one thread both reads a socket and hands its messages over, which
    # saves an eighth of a request's cost. A later grpcio may lack the switch, and would complain.
    # Without epoll, a channel would then take many seconds to reconnect.
    if sys.platform == "linux" and [*map(int, version("grpcio").split(".")[:2])] <= [1, 86]:
        os.environ.setdefault("GRPC_EXPERIMENTS", "-event_engine_client")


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
    add(
        "--worker-key",
        metavar="KEY",
        help="with --worker: its API key. '${NAME}', in single quotes, reads a variable and keeps "
        "the key out of process listings",
    )
    add(
        "--model",
        metavar="NAME",
        help="with --worker: the name to serve (default: the worker's). With connect: the model "
        "to use (default: the first)",
    )
    add(
        "--tokenizer",
        metavar="ID",
        help="with --worker: a hub id, folder or GGUF file (default: the worker's)",
    )
    add("--protocol", metavar="NAME", help="with --worker: vllm, sglang, chat, ... (default: auto)")
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, help="the port to listen on (default: 8080)")
    add(
        "--fast",
        action="store_const",
        dest="profile",
        const="fast",
        help="use the settings that cost the least CPU; it needs the uvicorn extra",
    )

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
    running = argparse.ArgumentParser(add_help=False, parents=[source])
    add = running.add_argument
    add("--url", help="where it listens (default: the configuration's address)")
    add("--key", help="an API key, or '${NAME}' to read a variable (default: the configuration's)")
    add = command(
        "connect", "print the settings that point an agent at a running proxy", running
    ).add_argument
    add("client", choices=["codex", "claude", "opencode"])
    add = command(
        "status", "show a running proxy's models, workers and MCP servers", running
    ).add_argument
    add("--json", action="store_true", help="print JSON in place of tables")
    add = command(
        "explain", "show a request's prompt and grammar, without a worker", source
    ).add_argument
    add("request", type=Path, help="a file that holds the request's JSON body")
    add("--output", type=Path, metavar="FILE", help="raw model output, to show how it is read")
    apis = ["chat", "completions", "responses", "messages"]
    add("--api", choices=apis, help="the request's API (default: told from its fields)")
    _add_verify(command("verify", "measure how well a model's tool calls come through", source))
    login = command("login", "log in to an MCP server that uses OAuth, in a browser", source)
    login.add_argument(
        "--no-browser", dest="browser", action="store_false", help="only print the address to open"
    )
    for each in login, command("logout", "delete and revoke the login at an MCP server", source):
        each.add_argument("server", help="its label, as in [mcp.servers.LABEL]")
    add = command("formats", "list the tool-call and reasoning formats").add_argument
    add("-c", "--config", type=Path, metavar="FILE", default=argparse.SUPPRESS, help="add its own")
    add = command("demo", "run a tiny model on this CPU, with a real MCP tool").add_argument
    add("--model", metavar="ID", default=argparse.SUPPRESS, help="a hub id or folder to run")
    add("--port", type=int, default=argparse.SUPPRESS, help="the port to listen on")
    return parser


def _add_verify(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "After a URL may come name=LABEL, model=NAME and key_env=VARIABLE, the variable that holds "
        "its key. With --config, --model picks one of the file's models."
    )
    add = parser.add_argument
    add("--url", nargs="+", metavar=("URL", "KEY=VALUE"), help="test this running proxy")
    add(
        "--against",
        nargs="+",
        action="append",
        default=[],
        metavar=("URL", "KEY=VALUE"),
        help="set this OpenAI-compatible server beside it; repeatable",
    )
    add(
        "--with",
        dest="variants",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set a proxy with this line of TOML beside it; repeatable",
    )
    add("--requests", type=Path, metavar="FILE", help="JSONL request bodies (default: built in)")
    add("--max-tokens", type=int, metavar="N", help="for each reply (default: 1024, or the file's)")
    add("--extra", default="{}", metavar="JSON", help="fields to set in every request")
    add("--concurrency", type=int, default=8, metavar="N", help="requests at once (default: 8)")
    add("--timeout", type=float, default=300, metavar="S", help="for each reply (default: 300)")
    add(
        "--allow",
        nargs="+",
        action="extend",
        default=[],
        metavar="ROW=PERCENT",
        help="how much of a row may miss before the exit status is 1",
    )
    add("--json", action="store_true", help="print JSON, and the table on standard error")
