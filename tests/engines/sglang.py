"""Starts real SGLang on the CPU."""

import json
import os
from contextlib import contextmanager
from functools import partial

from tests.engines.engine import CONTEXT, DIR, fetch, started

PORT, GRPC_PORT = 21060, 21061
HTTP, GRPC = f"http://127.0.0.1:{PORT}", f"grpc://127.0.0.1:{GRPC_PORT}"
ENV = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "1",
    "PATH": f"{DIR / 'sglang/bin'}{os.pathsep}{os.environ['PATH']}",
}


def running():
    return sum(load["num_running_reqs"] for load in json.loads(fetch(PORT, "/v1/loads"))["loads"])


@contextmanager
def serving(model, *flags, native=False, **variables):
    """Send it no seed: sampling with one needs a kernel that this install lacks, and kills it."""
    command = [
        *(DIR / "sglang/bin/sglang", "serve", "--model-path", model, "--served-model-name=demo"),
        *("--host=127.0.0.1", f"--port={PORT}", f"--context-length={CONTEXT}"),
        *("--device=cpu", "--attention-backend=torch_native", "--sampling-backend=pytorch"),
        *("--dtype=float32", "--max-total-tokens=4096", "--disable-overlap-schedule"),
        *("--incremental-streaming-output", *flags),
        *([f"--grpc-port={GRPC_PORT}"] if native else []),
    ]
    env = ENV | variables | ({"SGLANG_RUST_SERVER": "1"} if native else {})
    name = "sglang-native" if native else "sglang-http"
    with started(name, command, partial(fetch, PORT, "/ready"), **env) as process:
        yield process
