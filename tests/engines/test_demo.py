"""`proxy demo`, as a user runs it."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.engines.engine import LOCAL, SMALL, TINY, descendants, need


@contextmanager
def demo(*options, stdout=subprocess.PIPE):
    need(LOCAL / "proxy", SMALL)
    # A background job ignores Ctrl-C, and so would its children.
    command = ["env", "--default-signal=INT", LOCAL / "proxy", "demo", *map(str, options)]
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def children(process, count):
    """Wait until the demo has started `count` of them."""
    while process.poll() is None:
        if len(pids := descendants(process.pid)) >= count:
            return pids
        time.sleep(0.05)
    pytest.fail(process.stderr.read())


def alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


def test_off_a_terminal_it_answers_from_the_real_tool_and_exits():
    with demo("--model", SMALL) as process:
        pids = children(process, 2)
        output, errors = process.communicate()
    assert process.returncode == 0, errors
    assert "call is forced" in output
    assert re.search(r'Call +get_current_time {"timezone": ?"Asia/Tokyo"}', output)
    told = datetime.fromisoformat(re.search(r'"datetime": ?"(.*?)"', output)[1])
    assert abs(datetime.now(UTC) - told).total_seconds() < 1200
    assert f"{told:%M}" in output.partition("\nAnswer")[2], output
    assert not any(map(alive, pids))


def test_on_a_terminal_its_curl_line_works_until_ctrl_c():
    ours, theirs = pty.openpty()
    with open(ours) as terminal, demo("--model", SMALL, stdout=theirs) as process:
        os.close(theirs)
        curl = next(line for line in terminal if line.startswith("curl "))
        pids = children(process, 2)
        reply = json.loads(subprocess.run(curl, shell=True, capture_output=True).stdout)
        (call,) = reply["choices"][0]["message"]["mcp_calls"]
        assert json.loads(call["output"])["timezone"] == "Europe/London"
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 0
    assert not any(map(alive, pids))


@pytest.mark.parametrize(
    ("number", "started"), [(signal.SIGINT, 1), (signal.SIGTERM, 2), (signal.SIGKILL, 2)]
)
def test_no_child_outlives_it(number, started):
    with demo("--model", TINY) as process:
        pids = children(process, started)
        process.send_signal(number)
        errors = process.communicate()[1]
        assert number == signal.SIGKILL or "Traceback" not in errors
    while any(map(alive, pids)):
        time.sleep(0.05)


def test_a_model_that_cannot_be_loaded_is_named(tmp_path):
    with demo("--model", tmp_path) as process:
        errors = process.communicate()[1]
    assert process.returncode == 2
    assert f"cannot load the model {tmp_path}" in errors
    assert "Traceback" not in errors


def test_a_port_in_use_is_reported_before_anything_is_loaded():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with demo("--port", port) as process:
            output, errors = process.communicate()
    assert (process.returncode, output) == (2, "")
    assert f"cannot listen on 127.0.0.1:{port}" in errors
