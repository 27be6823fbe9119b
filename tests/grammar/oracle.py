"""Real xgrammar, over a vocabulary of bytes: what a grammar accepts, and samples drawn from it."""

import json
import sys
from importlib import import_module
from unittest.mock import MagicMock

import numpy as np
import pytest


def _load():
    """Import xgrammar past its imports of torch and transformers, and leave no trace of that."""
    pytest.importorskip("tvm_ffi", reason="the xgrammar extra is not installed")
    absent = {"torch", "transformers"} - sys.modules.keys()
    sys.modules.update({name: MagicMock(LogitsProcessor=object) for name in absent})
    try:
        return import_module("xgrammar")
    finally:
        for name in list(sys.modules):
            if absent and name.partition(".")[0] in {"xgrammar", *absent}:
                del sys.modules[name]


xgr = _load()
DIALECT = "current" if hasattr(xgr.structural_tag, "OptionalFormat") else "legacy"
"""The engine tests run these tests again on xgrammar 0.1.32."""
END = 256
_compiler = xgr.GrammarCompiler(
    xgr.TokenizerInfo([*(bytes([b]) for b in range(256)), b"<END>"], stop_token_ids=[END]),
    max_threads=1,
)


class Oracle:
    def __init__(self, grammar):
        """Compile a `Grammar` as vLLM does."""
        match grammar.kind:
            case "structural_tag":
                self._compiled = _compiler.compile_structural_tag(grammar.value)
            case "json_schema":
                self._compiled = _compiler.compile_json_schema(grammar.value)
            case "json_object":
                self._compiled = _compiler.compile_json_schema('{"type": "object"}')
            case "regex":
                self._compiled = _compiler.compile_regex(grammar.value)
            case "choice":
                choices = " | ".join(map(json.dumps, json.loads(grammar.value)))
                self._compiled = _compiler.compile_grammar(f"root ::= {choices}")
            case "grammar":
                self._compiled = _compiler.compile_grammar(grammar.value)

    def accepts(self, text):
        matcher = xgr.GrammarMatcher(self._compiled)
        return matcher.accept_string(text) and matcher.accept_token(END)

    def draw(self, rng, start="", closers=(), limit=4000):
        """A random output. Free text is mostly punctuation, and ends with one of `closers`."""
        matcher = xgr.GrammarMatcher(self._compiled)
        assert matcher.accept_string(start)
        output = bytearray(start.encode())
        mask = np.zeros((1, 9), np.int32)
        for _ in range(limit):
            matcher.fill_next_token_bitmask(mask)
            bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: END + 1]).tolist()
            if len(allowed) > 60:
                closer = rng.choice(closers) if closers and rng.random() < 0.1 else ""
                if closer and matcher.accept_string(closer):
                    output += closer.encode()
                    continue
                allowed = [token for token in allowed if token in _LIKELY] or allowed
            token = rng.choice(allowed)
            if token == ord("u") and output.endswith(b"\\"):
                continue  # xgrammar would go on to allow half a surrogate pair.
            if token == END:
                return output.decode()
            assert matcher.accept_token(token)
            output.append(token)
        raise AssertionError(f"the grammar did not end: {output[:300]!r}")


_LIKELY = {*b"ab1 \n'\"\\<>{}[],:", END}
