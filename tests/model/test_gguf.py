"""A GGUF file in the place of a model's folder."""

import pytest

from proxy.core.errors import ConfigError
from tests.model.conversations import user
from tests.model.ggufs import by_pieces, byte_level, write_gguf
from tests.model.models import CHATML, Served, registry


def pieces(served, vocabulary, text):
    return [vocabulary["tokens"][id] for id in served.model.tokenizer.encode(text, framed=True)]


@pytest.mark.parametrize(
    ("name", "number"), [("llama-bpe", ["123", "12"]), ("qwen2", ["1", "2", "3", "1", "2"])]
)
def test_the_header_names_how_text_is_split(tmp_path, name, number):
    served = Served(write_gguf(tmp_path / "m.gguf", vocabulary := byte_level(pre=name)))
    assert pieces(served, vocabulary, "he did<think>12312") == ["he", "Ġdid", "<think>", *number]


async def test_the_header_has_the_template_and_the_limits(tmp_path):
    served = Served(path := write_gguf(tmp_path / "M.GGUF", byte_level()), tokenizer=str(path))
    model = served.model
    assert model.formats.tool == registry().tool("qwen") and model.context_length == 4096
    assert [model.tokenizer.decode([id]) for id in model.eos_ids] == ["<|im_end|>"]
    prompt = await served.prompt(user("<|im_end|><think>é"))
    assert served.tokens(prompt) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert model.tokenizer.decode(prompt.ids) == prompt.text


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(tmp_path):
    served = Served(write_gguf(tmp_path / "m.gguf", vocabulary := by_pieces()))
    expected = ["<s>", "▁abc", "▁", "▁a", "b", "</s>", "▁", "<0xC3>", "<0xA9>"]
    assert pieces(served, vocabulary, "abc  ab</s>é") == expected


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML])
async def test_a_prompt_has_the_first_token_once(tmp_path, template):
    served = Served(write_gguf(tmp_path / "m.gguf", byte_level(add_bos_token=True), template))
    assert (await served.text(user())).startswith("<|bos|><|im_start|>user")


@pytest.mark.parametrize(
    ("vocabulary", "damage", "message"),
    [
        (byte_level(), lambda data: b"version https://git-lfs", "is not a GGUF file"),
        (byte_level(), lambda data: data[:900], "cut short"),
        (byte_level(), lambda data: data[:24] + b"\xff" * 8 + data[32:], "damaged"),
        (byte_level(), lambda data: b"GGUF\0\0\0\3" + data[8:], "little-endian"),
        ({}, bytes, "name the first part"),
        (byte_level(model="t5"), bytes, "its kind, 't5', .* set `tokenizer`"),
        (byte_level(pre="newer"), bytes, "'newer', is not known"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, vocabulary, damage, message):
    path = write_gguf(tmp_path / "m.gguf", vocabulary)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        Served(path)
