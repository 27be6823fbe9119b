"""The command. Servers are measured one after another, since they may share an engine."""

import asyncio
import re
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, aclosing

from tqdm import tqdm

from proxy.cli.verify import report
from proxy.cli.verify.cases import Case, read_cases
from proxy.cli.verify.client import Client, Completion, Failed
from proxy.cli.verify.judge import Column, Judge
from proxy.cli.verify.servers import own_proxy, parse_server, prepare
from proxy.config.settings import Settings
from proxy.core.errors import ConfigError
from proxy.formats import Registry

_TABLES = re.compile(r"^(\w+\.)+")


async def verify(
    settings: Settings | None, variants: Mapping[str, Settings], options: Namespace
) -> int:
    """Without `settings`, the server under test is the one at `--url`.

    `variants` are the settings that each `--with` gives.
    """
    _check_flags(options)
    if settings in variants.values():
        raise ConfigError("--with changes nothing: the file or a PROXY_ variable decides that key")
    allowed = report.allowances(options.allow)
    others = [parse_server("--against", words) for words in options.against]
    cases = read_cases(options.requests, options.max_tokens, options.extra)
    judge = Judge(Registry(settings.formats if settings else None))

    async with AsyncExitStack() as stack:
        servers = [] if settings else [parse_server("--url", options.url)]
        proxies = [("proxy", settings)] if settings else []
        proxies += [(f"proxy, {_TABLES.sub('', line)}", each) for line, each in variants.items()]
        for label, each in proxies:
            started = own_proxy(label, each, getattr(options, "model", None))
            servers.append(await stack.enter_async_context(started))
        columns: list[Column] = []
        clients = []
        for server in (*servers, *others):
            client = Client(server.url, server.key, options.timeout)
            clients.append(await stack.enter_async_context(aclosing(client)))
            model = await prepare(server, client, columns[0].model if columns else None)
            columns.append(Column(server.name, server.url, model))
        for column, client in zip(columns, clients, strict=True):
            await _measure(column, client, cases, judge, options.concurrency)

    failed = report.failures(columns[0], allowed)
    print(report.as_text(columns, len(cases), failed), file=sys.stderr if options.json else None)
    if options.json:
        print(report.as_json(columns, len(cases), failed))
    return 1 if failed else 0


def _check_flags(options: Namespace) -> None:
    given = vars(options)
    if stray := given.keys() & {"host", "port"}:
        raise ConfigError(f"--{min(stray)} does not go with verify, which picks its own address")
    own = given.keys() & {"config", "worker", "tokenizer", "protocol", "model"}
    if options.url and own:
        raise ConfigError(f"--{min(own)} does not go with --url; see `proxy verify --help`")
    for flag in ("concurrency", "timeout", "max_tokens"):
        if given[flag] is not None and not 0 < given[flag] < 1e9:
            raise ConfigError(f"--{flag.replace('_', '-')} must be a number above 0")


async def _measure(
    column: Column, client: Client, cases: Sequence[Case], judge: Judge, concurrency: int
) -> None:
    slots = asyncio.Semaphore(concurrency)
    # With `disable=None` there is a bar only on a terminal.
    with tqdm(desc=column.name, total=2 * len(cases), unit="reply", disable=None) as bar:

        async def ask(case: Case, stream: bool) -> Completion | Failed:
            try:
                return await client.chat(case.body | {"model": column.model}, stream)
            except Failed as error:
                return error
            finally:
                bar.update()

        async def ask_twice(case: Case) -> tuple[Completion | Failed, Completion | Failed]:
            async with slots:
                return await ask(case, False), await ask(case, True)

        replies = await asyncio.gather(*map(ask_twice, cases))
    for case, pair in zip(cases, replies, strict=True):
        judge.score(column, case, *pair)
