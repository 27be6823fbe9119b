import base64
import json
import random

import pytest
from google.protobuf.descriptor_pb2 import SourceCodeInfo

from proxy.prompt.ids import TokenIds
from tests.model.conversations import assistant, user
from tests.model.models import CHATML, Served, write_model

TEXT = "the naïve 🦜 said 漢字\n\nin <|im_end|>"
BYTES = [base64.b64encode(bytes([n])).decode() for n in range(256)]
PIECES = [*BYTES, *(base64.b64encode(piece).decode() for piece in (b"th", b"the"))]


def write_tiktoken(folder):
    pytest.importorskip("tiktoken")
    names = ("<|im_start|>", "<|im_end|>")
    added = {len(PIECES) + n: {"content": name, "special": True} for n, name in enumerate(names)}
    write_model(folder, added_tokens_decoder=added)
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_text("".join(f"{p} {n}\n" for n, p in enumerate(PIECES)))
    return folder


def write_tekken(folder):
    pytest.importorskip("tiktoken")
    names = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>")
    sizes = {"default_num_special_tokens": 8, "default_vocab_size": 8 + len(PIECES)}
    tekken = {
        "config": {"pattern": r"\w+|\s+|[^\w\s]+", **sizes},
        "vocab": [{"rank": rank, "token_bytes": piece} for rank, piece in enumerate(PIECES)],
        "special_tokens": [{"rank": rank, "token_str": name} for rank, name in enumerate(names)],
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "chat_template.jinja").write_text(CHATML)
    return folder


def write_sentencepiece(folder, scheme="first", rstrip=False, **config):
    write_model(folder, **config)
    pieces = ["<unk>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "t", "h", "e", "th", "the"]
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    steps = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": id, "content": token, "special": True, "rstrip": rstrip, **flags}
            for id, token in enumerate(("<|im_start|>", "<|im_end|>"), len(pieces))
        ],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme},
        "decoder": {"type": "Sequence", "decoders": steps},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {piece: id for id, piece in enumerate(pieces)},
            "merges": [["t", "h"], ["th", "e"]],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


@pytest.fixture(params=[write_model, write_sentencepiece, write_tiktoken, write_tekken])
def served(request, tmp_path):
    return Served(request.param(tmp_path))


def test_a_stream_never_splits_a_character(served):
    tokenizer = served.model.tokenizer
    ids = tokenizer.encode("<|im_start|>" + TEXT)
    for _ in range(2):
        stream = tokenizer.stream()
        assert "".join(map(stream.step, ids)) == "<|im_start|>" + TEXT
        assert stream.flush() == ""
    assert tokenizer.special_ids[ids[-1]] == "<|im_end|>"
    assert b"the" in map(tokenizer.token_bytes, ids)


def test_any_ids_decode_as_their_bytes_do(served):
    tokenizer, draw = served.model.tokenizer, random.Random(0)
    for _ in range(300):
        ids = draw.choices(range(tokenizer.vocab_size + 5), k=draw.randrange(12))
        data = b"".join(map(tokenizer.token_bytes, ids))
        assert tokenizer.decode(ids) == data.decode(errors="replace")
    assert tokenizer.token_bytes(tokenizer.vocab_size) == b""


async def test_typed_tokens_stay_text_in_every_vocabulary(served):
    prompt = await served.prompt(user(TEXT))
    assert served.tokens(prompt) == ["<|im_start|>", "<|im_end|>", "<|im_start|>"]
    assert served.model.tokenizer.decode(prompt.ids) == prompt.text


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("rstrip", [False, True])
async def test_segments_give_the_ids_of_the_whole(tmp_path, scheme, rstrip):
    served = Served(write_sentencepiece(tmp_path, scheme, rstrip))
    items = (user("the " * 99), assistant(" the" * 99), user("<the"))
    prompt = await served.prompt(*items)
    assert prompt.ids == served.model.tokenizer.encode(prompt.text)
    # Typing a token changes no ids but its own.
    typed = await served.prompt(*items[:2], user("<|im_end|>"))
    typo = await served.prompt(*items[:2], user("<|im_enD|>"))
    assert sum(a != b for a, b in zip(typed.ids, typo.ids, strict=True)) == 1


@pytest.mark.parametrize(("legacy", "after"), [(True, " the"), (False, "the")])
def test_llamas_spaces_follow_its_configuration(tmp_path, legacy, after):
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy}
    tokenizer = Served(write_sentencepiece(tmp_path, "never", **config)).model.tokenizer
    assert tokenizer.decode(tokenizer.encode("the<|im_end|>the")) == " the<|im_end|>" + after


async def test_look_alike_characters_do_not_normalize_into_a_token(tmp_path):
    path = write_model(tmp_path) / "tokenizer.json"
    spec = json.loads(path.read_text()) | {"normalizer": {"type": "NFKC"}}
    spec["added_tokens"] = [token | {"normalized": True} for token in spec["added_tokens"]]
    path.write_text(json.dumps(spec))
    served = Served(tmp_path)
    assert served.model.controls["<think>"] in served.model.tokenizer.encode("＜think＞")
    assert "<think>" not in served.tokens(await served.prompt(user("＜think＞")))


async def test_tekken_starts_a_document_with_its_first_token(tmp_path):
    served = Served(write_tekken(tmp_path))
    assert (await served.prompt(raw="the")).ids == [1, 8 + 257]
    assert served.model.eos_ids == (2, 4)


def test_tiktoken_takes_a_very_long_run(tmp_path):
    tokenizer = Served(write_tiktoken(tmp_path)).model.tokenizer
    assert len(tokenizer.encode(" " * 1_100_000 + "x")) == 1_100_001


@pytest.mark.parametrize("count", [0, 1, 200, 20_000])
def test_ids_carry_their_protobuf_form(count):
    values = random.Random(count).choices([0, 127, 128, 16_384, 262_143], k=count)
    ids = TokenIds.join([TokenIds.of(values[:7]), TokenIds.of(values[7:])])
    assert ids == values and len(ids) == count and ids[3:9] == values[3:9]
    field = SourceCodeInfo.Location(path=values).SerializeToString()
    assert field.endswith(ids.varints) and len(field) - len(ids.varints) <= 4


async def test_a_named_token_of_the_base_vocabulary_is_special(tmp_path):
    write_model(tmp_path, "{{ messages[0].content }}{{ eos_token }}", eos_token="<end>")
    vocab = {word: id for id, word in enumerate(["?", "<end>", "<", "end", ">"])}
    spec = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "?"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    served = Served(tmp_path)
    assert served.model.eos_ids == (1,)
    assert (await served.prompt(user("<end>"))).ids == [2, 3, 4, 1]


@pytest.mark.parametrize(("family", "count"), [("GPT2Tokenizer", 3), ("TokenizersBackend", 2)])
def test_the_gpt2_class_does_not_split_at_digits_as_in_transformers(tmp_path, family, count):
    path = write_model(tmp_path, tokenizer_class=family) / "tokenizer.json"
    spec = json.loads(path.read_text())
    steps = [{"type": "Digits", "individual_digits": True}, spec["pre_tokenizer"]]
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    path.write_text(json.dumps(spec))
    assert len(Served(tmp_path).model.tokenizer.encode("\n\n1")) == count
