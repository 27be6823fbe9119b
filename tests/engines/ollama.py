"""Starts real Ollama with the small model thrice: it cannot think, it must, and it may."""

import os
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.engines.engine import CONTEXT, DIR, SMALL, descendants, fetch, need, started

PORT = 21070
URL = f"http://127.0.0.1:{PORT}"
PROGRAM, WEIGHTS = DIR / "ollama/bin/ollama", DIR / f"{SMALL.name}.gguf"
TEMPLATE = """<|im_start|>system
{{ or .System "You are a helpful assistant." }}{{ if .Tools }}
You can call these functions:
<tools>
{{ range .Tools }}{{ json .Function }}
{{ end }}</tools>
To call one, reply with:
<tool_call>
{"name": "function_name", "arguments": {"argument": "value"}}
</tool_call>{{ end }}<|im_end|>
{{ $open := false }}{{ range $at, $_ := .Messages }}{{ if eq .Role "tool" }}<|im_start|>user
<tool_response>
{{ .Content }}
</tool_response>
Now answer my question in one plain sentence, using this result.<|im_end|>
{{ else if ne .Role "system" }}<|im_start|>{{ .Role }}
THOUGHT{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}
{{- $open = and (eq .Role "assistant") (eq (len (slice $.Messages $at)) 1) }}
{{- if not $open }}<|im_end|>
{{ end }}{{ end }}{{ end }}{{ if not $open }}<|im_start|>assistant
OPENING{{ end }}"""
THOUGHT = "{{ if .Thinking }}<think>\n{{ .Thinking }}</think>\n\n{{ end }}"
MODELS = {
    "demo": TEMPLATE.replace("THOUGHT", "").replace("OPENING", ""),
    "ann/thinker:v2": TEMPLATE.replace("THOUGHT", THOUGHT).replace("OPENING", "<think>\n"),
    "hasty": TEMPLATE.replace("THOUGHT", THOUGHT).replace("OPENING", ""),
}
# It has no `ignore_eos`, so a schema keeps it writing.
_NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 900}
ENDLESS = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": _NUMBERS}}
}


@contextmanager
def serving():
    need(WEIGHTS)
    with TemporaryDirectory(dir=DIR) as home:
        env = {"HOME": home, "OLLAMA_MODELS": home, "OLLAMA_HOST": URL, "OLLAMA_NO_CLOUD": "1"}
        with started("ollama", [PROGRAM, "serve"], partial(fetch, PORT, "/api/version"), **env):
            for name, template in MODELS.items():
                Path(home, "Modelfile").write_text(
                    f'FROM {WEIGHTS}\nTEMPLATE """{template}"""\n'
                    f"PARAMETER num_ctx {CONTEXT}\nPARAMETER num_thread 1\n"
                )
                command = [PROGRAM, "create", name]
                subprocess.run(command, cwd=home, env=os.environ | env, check=True)
            yield


def running():
    """Ollama does not tell, so this watches whether a model's process uses the CPU."""
    before = _ticks()
    time.sleep(1)
    return int(_ticks() - before > 3)


def _ticks():
    total = 0
    for pid in descendants(os.getpid()):
        with suppress(OSError):
            if b"ollama\0runner\0" in Path(f"/proc/{pid}/cmdline").read_bytes():
                total += sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))
    return total
