"""Small GGUF files without tensors, whose ids can be worked out by hand."""

import struct

from proxy.testing.model import TEMPLATE

MERGES = ["1 2", "12 3", "h e", "Ġ d", "i d", "Ġd id", "o r"]
CONTROLS = ["<|im_start|>", "<|im_end|>", "<|bos|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def byte_level(**changes):
    """An id under 256 is that byte. Then come the merges' tokens, the controls and the markers."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    letters = [chr(256 + hidden.index(b) if b in hidden else b) for b in range(256)]
    learned = letters + [merge.replace(" ", "") for merge in MERGES]
    tokens = [*learned, *CONTROLS, *MARKERS, "[PAD270]"]
    return {
        "model": "gpt2",
        "pre": "llama-bpe",
        "tokens": tokens,
        "token_type": [1] * len(learned) + [3] * len(CONTROLS) + [4] * len(MARKERS) + [5],
        "merges": MERGES,
        "eos_token_id": tokens.index("<|im_end|>"),
        "bos_token_id": tokens.index("<|bos|>"),
    } | changes


def by_pieces():
    words = {"▁▁": -99.0, "▁a": -1.0, "bc": -2.0, "ab": -3.0, "▁abc": -4.0}
    words |= dict.fromkeys("▁abc", -5.0)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    return {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(words),
        "scores": [0.0] * 259 + [*words.values()],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }


def write_gguf(path, vocabulary, template=TEMPLATE):
    header = {"general.architecture": "tiny", "tiny.context_length": 4096}
    header |= {"tokenizer.chat_template": template}
    header |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    pairs = (pack(key) + struct.pack("<I", KINDS[type(v)]) + pack(v) for key, v in header.items())
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(header)) + b"".join(pairs))
    return path


KINDS = {int: 5, float: 6, bool: 7, str: 8, list: 9}


def pack(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", KINDS[type(value[0])], len(value)) + b"".join(map(pack, value))
    return struct.pack({int: "<i", float: "<f", bool: "<?"}[type(value)], value)
