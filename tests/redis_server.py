"""A real Redis or Valkey server on loopback.

Import both fixtures where either is needed.
"""

import shutil
import socket
import subprocess
import time

import pytest


class RedisServer:
    """Keeps its port and its data across `kill` and `start`."""

    password = "pass/word-of-the-store"

    def __init__(self, program, folder):
        import redis

        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"redis://:{self.password.replace('/', '%2F')}@127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self._command = [
            *(program, "--bind", "127.0.0.1", "--port", str(self.port), "--dir", str(folder)),
            *("--requirepass", self.password, "--save", ""),
            *("--appendonly", "yes", "--appendfsync", "always"),
        ]

    def start(self, *options):
        import redis

        self.process = subprocess.Popen([*self._command, *options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            try:
                return self.client.ping()
            except redis.ConnectionError:
                time.sleep(0.01)
        raise RuntimeError(f"{self._command[0]} exited with status {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()


@pytest.fixture
def redis_servers(tmp_path_factory):
    """Starts a server with the given options, as often as it is called."""
    pytest.importorskip("redis", reason="the `redis` extra is not installed")
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if program is None:
        pytest.skip("neither redis-server nor valkey-server is installed")
    servers = []

    def start(*options):
        servers.append(RedisServer(program, tmp_path_factory.mktemp("redis")))
        servers[-1].start(*options)
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def redis_server(redis_servers):
    return redis_servers()
