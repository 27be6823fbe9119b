"""Small models on disk: a real byte-level tokenizer beside any chat template."""

import json
import re
from functools import cache
from pathlib import Path

import pytest

from proxy.config.formats import FormatsSettings
from proxy.config.models import ModelSettings
from proxy.core.request import Request
from proxy.formats import Registry
from proxy.model import load_model
from proxy.prompt.stage import PromptStage

SHARED = Path(__file__).parents[2].parent / "shared" / "templates"
INDEX = json.loads((SHARED / "index.json").read_text()) if SHARED.is_dir() else []
PUBLIC = {entry["file"].removesuffix(".jinja"): entry for entry in INDEX}
needs_public = pytest.mark.skipif(not PUBLIC, reason="needs the public templates in ../shared")

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKEN = re.compile(
    r"<[|｜][^<>\s]+?[|｜]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{3,}\]|<SPECIAL_\d+>|\]~b\]|｜DSML｜"
    r"|</?(?:\w+:)?(?:think|tool_call|tool_response|arg_key|arg_value|TOOLCALL)>"
)
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ċ", "Ċ"), (">", "Ċ"), ("<", "/")]


@cache
def registry():
    return Registry(FormatsSettings())


def write_tokenizer(folder, tokens):
    """Tokens with a bar in them are flagged special; the others are only added."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces = [*map(chr, printable), *map(chr, range(256, 324)), *map("".join, MERGES)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": "|" in token, **flags}
            for id, token in enumerate(dict.fromkeys(tokens), len(pieces))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {piece: id for id, piece in enumerate(pieces)},
            "merges": MERGES,
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))


def write_model(folder, template=CHATML, **config):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"eos_token": "<|im_end|>", "chat_template": template} | config
    named = [token for key, token in config.items() if key.endswith("_token") and token]
    write_tokenizer(folder, [*named, *TOKEN.findall(str(template)), "<think>", "</think>"])
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


class Served:
    """A loaded model and its stage."""

    def __init__(self, folder, **settings):
        settings = ModelSettings(**{"name": "m", "workers": ["grpc://127.0.0.1:1"]} | settings)
        self.model = load_model(settings, str(folder), registry())
        self.stage = PromptStage(self.model, settings)

    async def prompt(self, *items, **fields):
        return await self.stage.render(Request("r", "m", items, **fields))

    async def text(self, *items, **fields):
        return (await self.prompt(*items, **fields)).text

    def tokens(self, prompt):
        """The added tokens of a prompt, in order."""
        added = self.model.tokenizer.added_ids
        return [added[id] for id in prompt.ids if id in added]


def write_public(folder, name):
    entry = PUBLIC[name]
    template = (SHARED / entry["file"]).read_text()
    return write_model(folder, template, bos_token=entry["bos_token"], eos_token=entry["eos_token"])
