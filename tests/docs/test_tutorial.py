"""The tutorial, followed as it is written, with a scripted worker in place of the model."""

import asyncio
import json
import os
import re
import shutil
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from proxy.local import DEFAULT_MODEL
from proxy.testing import ScriptedWorker, write_model
from tests.harness import ROOT, call, free_port

PAGE = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
BLOCKS = re.compile(r"^```\w*\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Ids, the date, durations and token counts, with the padding before a duration.
VARYING = re.compile(
    r'(?<=chatcmpl-)\w+|(?<="call_)\w+|\d{4}-\d\d-\d\dT[\d:]+|\b[A-Z][a-z]+day\b'
    r'| +[\d.]+(?= ms)|(?<="created": )\d+|(?<=_tokens": )[1-9]\d*|(?<==)[1-9]\d*'
)


def steady(text):
    return VARYING.sub("*", text).strip()


class Terminals:
    """Shells in a folder that looks like the clone, with the environment activated."""

    def __init__(self, folder, port):
        (folder / "examples").symlink_to(ROOT / "examples")
        self.folder = folder
        self.env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PROXY_SERVER__PORT": str(port),
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "PYTHONUTF8": "1",
            "no_proxy": "127.0.0.1",
        }

    @asynccontextmanager
    async def start(self, command):
        shell = await asyncio.create_subprocess_exec(
            *("bash", "-eo", "pipefail", "-c", command),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            cwd=self.folder,
            env=self.env,
            start_new_session=True,
        )
        try:
            yield shell
        finally:
            if shell.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGKILL)
            await shell.wait()

    async def run(self, command):
        async with self.start(command) as shell:
            output = (await shell.communicate())[0].decode()
        assert shell.returncode == 0, output
        return output


async def paragraph(shell):
    return (await shell.stdout.readuntil(b"\n\n")).decode()


async def logged(shell, *messages):
    log = ""
    while not all(message in log for message in messages):
        line = await shell.stdout.readline()
        assert line, log
        log += line.decode()


@pytest.mark.timeout(300)  # It starts five Python programs, one after another.
@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
async def test_each_command_prints_what_the_page_shows(tmp_path):
    template = (ROOT / "proxy/local/tools.jinja").read_text()
    model = write_model(tmp_path / "model", template=template, tokens=(), context_length=8192)
    async with ScriptedWorker(model, name=DEFAULT_MODEL) as worker:
        ports = {"50051": worker.port, "8080": free_port(), "4318": free_port()}
        page = re.sub(rf"\b({'|'.join(ports)})\b", lambda port: str(ports[port[0]]), PAGE)
        # The first two blocks need torch. A block that is added to the page has to be named here.
        _install, _start_worker, address, config, *steps = BLOCKS.findall(page)
        check, checked, listen, listening, serve, ask, reply, trace, scrape, scraped = steps
        answer = json.loads(reply)["choices"][0]["message"]["content"]
        worker.queue("~", call("get_current_time", timezone="Asia/Tokyo"), answer)
        assert address.strip() == worker.url

        terminals = Terminals(tmp_path, ports["8080"])
        (tmp_path / "proxy.toml").write_text(config)
        checking = await terminals.run(check)
        assert checking.replace(str(model), DEFAULT_MODEL) == checked

        async with terminals.start(listen) as receiver, terminals.start(serve) as proxy:
            assert (await paragraph(receiver)).strip() == listening.strip()
            await logged(proxy, "model ready", "listening")
            assert steady(await terminals.run(ask)) == steady(reply)
            assert steady(await paragraph(receiver)) == steady(trace)
            assert await terminals.run(scrape) == scraped

            os.killpg(proxy.pid, signal.SIGTERM)
            assert b"Traceback" not in (await proxy.communicate())[0]

    _checked, first, second = worker.requests
    assert first.grammar
    assert "+09:00" in second.text
