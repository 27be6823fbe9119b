"""Merges are dropped to save memory. The library on the untouched file says what the ids are."""

import json
import random

import msgspec
import pytest
import tokenizers

from proxy.model.files import ModelFiles
from proxy.model.merges import shrink
from proxy.model.vocabulary import load_vocabulary

PROSE = (
    "the other theme is there, in the inner tin. Привет, приветливый мир! 漢字と漢語の字 "
    "नमस्ते नमक مرحبا بحر 🦜🦜🦩 def f(x):\n"
    "        return f(x - 1) + f(x - 11)  # ====== aaaaaaa\n\n\n"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}


def every_cut(tokens):
    """The merges of a vocabulary that was converted from tiktoken."""
    cuts = [(token[:n], token[n:]) for token in tokens for n in range(1, len(token))]
    return [cut for cut in cuts if {*cut} <= tokens.keys()]


def bpe(tokens, merges, **fields):
    vocab = {token: id for id, token in enumerate(dict.fromkeys(tokens))}
    return {"type": "BPE", "vocab": vocab, "merges": merges, **fields}


def shrunk(model):
    return msgspec.json.decode(msgspec.json.encode(shrink(msgspec.Raw(json.dumps(model)))))


def assert_same_ids(folder, model, texts, **steps):
    document = json.dumps({"version": "1.0", "added_tokens": [], "model": model, **steps})
    (folder / "tokenizer.json").write_text(document)
    ours, theirs = load_vocabulary(ModelFiles(str(folder))), tokenizers.Tokenizer.from_str(document)
    theirs = theirs.compile() if hasattr(theirs, "compile") else theirs
    for text in texts:
        assert ours.encode(text, False) == theirs.encode(text).ids, text


@pytest.mark.parametrize("seed", range(60))
def test_any_order_of_merges_gives_the_same_ids(tmp_path, seed):
    draw, letters = random.Random(seed), "abc"[: 1 + seed % 3]
    tokens = dict.fromkeys(letters)
    for _ in range(80):
        if len(token := "".join(draw.choices([*tokens], k=2))) < 10:
            tokens[token] = None
    merges = every_cut(tokens)
    for _ in range(draw.choice([0, 3, 100])):
        merges.insert(draw.randrange(len(merges)), merges.pop(draw.randrange(len(merges))))
    merges += draw.sample(merges, draw.choice([0, 0, 0, 2]))
    written = merges if seed % 2 else ["#version: 0.2", *map(" ".join, merges)]
    texts = ["".join(draw.choices([*tokens], k=draw.randint(1, 9))) for _ in range(200)]
    assert_same_ids(tmp_path, bpe(tokens, written), [*tokens, *texts])


def test_a_byte_level_vocabulary_shrinks_and_gives_the_same_ids(tmp_path):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted({*range(256)} - {*printable})
    table = {byte: 256 + n for n, byte in enumerate(others)}
    spelled, draw = PROSE.encode().decode("latin-1").translate(table), random.Random(0)
    pieces = sorted({spelled[at : at + n] for at in range(len(spelled)) for n in range(2, 7)})
    pieces.sort(key=lambda piece: len(piece) + draw.random() * 1.2)
    tokens = dict.fromkeys([*map(chr, [*printable, *table.values()]), *pieces])
    model = bpe(tokens, every_cut(tokens))
    assert len(shrunk(model)["merges"]) < len(model["merges"]) / 2

    texts = [PROSE, draw.randbytes(2000).decode(errors="replace")]
    for _ in range(300):
        starts = draw.sample(range(len(PROSE)), 8)
        texts.append("".join(PROSE[at : at + draw.randrange(12)] for at in starts))
    assert_same_ids(tmp_path, model, texts, pre_tokenizer=BYTE_LEVEL, decoder=BYTE_LEVEL)


@pytest.mark.parametrize("odd", [" ", "#version"])
def test_a_merge_that_cannot_be_a_line_is_kept(tmp_path, odd):
    tokens = dict.fromkeys([*odd, "x", *(f"{odd}x"[:n] for n in range(2, len(odd) + 2))])
    assert_same_ids(tmp_path, bpe(tokens, every_cut(tokens)), [f"{odd}x"])


@pytest.mark.parametrize("whole", ["<unk>", "<0x7A>"])
def test_a_token_that_stands_for_an_unknown_character_still_merges(tmp_path, whole):
    # Spelled out, the last two characters join first, so that `whole` never forms.
    joined = [whole[n:] + "a" for n in reversed(range(len(whole)))]
    merges = [(token[0], token[1:]) for token in joined] + [(whole, "a")]
    fallback = [f"<0x{n:02X}>" for n in range(256)] if "0x" in whole else []
    tokens = ["<unk>", *fallback, *whole, "a", *joined]
    model = bpe(tokens, merges, unk_token="<unk>", byte_fallback=bool(fallback))
    assert_same_ids(tmp_path, model, ["za", f"{whole}a"])


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 3),
        ({"dropout": 0.1}, 4),
        ({"continuing_subword_prefix": "b"}, 4),
        ({"end_of_word_suffix": "c"}, 4),
    ],
)
def test_only_plain_bpe_loses_merges(fields, count):
    tokens = dict.fromkeys(["a", "b", "c", "ab", "bc", "abc"])
    assert len(shrunk(bpe(tokens, every_cut(tokens), **fields))["merges"]) == count
