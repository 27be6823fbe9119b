"""Runs one target under atheris, which is not among the development dependencies:

    uv pip install atheris && .venv/bin/python -m tests.fuzz chat -max_total_time=180

The targets are chat, completions, responses, messages and scanner. The other arguments are
libFuzzer's: give the `crash-*` file that a failure leaves to run that input again.
"""

import sys

import atheris

name = sys.argv.pop(1)
with atheris.instrument_imports(include=["proxy"]):
    if name == "scanner":
        from tests.fuzz.scanner import target
    else:
        from tests.fuzz.decoders import target_for

        target = target_for(name)

atheris.Setup(
    [sys.argv[0], "-max_len=512", "-len_control=0", "-timeout=30", *sys.argv[1:]],
    lambda data: target(atheris.FuzzedDataProvider(data)),
)
atheris.Fuzz()
