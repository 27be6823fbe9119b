"""The tokenizer of a GGUF file. The header leaves part of it unsaid, so a worker's ids decide."""

from itertools import islice, zip_longest

import msgspec

from proxy.core.errors import ConfigError
from proxy.core.request import Json
from proxy.model.files import ModelFiles
from proxy.model.gguf.convert import Gguf
from proxy.model.sample import Sample
from proxy.model.tokenizer import Tokenizer
from proxy.model.vocabulary import HuggingFace

_ADVICE = 'set `tokenizer` to the hub id or folder of the original model, or `protocol` to "chat"'


_OTHER_FILE = "the worker has another vocabulary, and so another file"


def rebuild(gguf: Gguf, files: ModelFiles, sample: Sample | None) -> Tokenizer:
    """Raises `ConfigError` rather than give a tokenizer that the worker contradicts."""
    try:
        if sample and max(sample.ids) >= gguf.size:
            raise ValueError(_OTHER_FILE)
        place = _choose(*gguf.narrowed(sample), files) if sample else 0
        for document in islice(gguf.tokenizers(sample), place, None):
            return _build(document, files)
        raise ValueError(f"its way to split text, {gguf.splitter_name!r}, is not known")
    except Exception as error:  # tokenizers 0.2x raises the base class
        why = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ConfigError(f"cannot follow the tokenizer of {gguf.path}: {why}; {_ADVICE}") from None


def _choose(gguf: Gguf, sample: Sample, files: ModelFiles) -> int:
    """The place of the first of the file's tokenizers that gives the worker's ids."""
    why, wanted = "", [*sample.ids]
    for place, document in enumerate(gguf.tokenizers(sample)):
        tokenizer = _build(document, files)
        if (ids := tokenizer.encode(sample.text, framed=True)) == wanted:
            return place
        if sample.text[:20] not in tokenizer.decode(wanted):
            raise ValueError(_OTHER_FILE)
        at = next(n for n, (a, b) in enumerate(zip_longest(ids, wanted)) if a != b)
        ours, theirs = ([tokenizer.decode([id]) for id in x[at : at + 4]] for x in (ids, wanted))
        why = why or f"the worker cuts a text into {theirs}, where the proxy has {ours}"
    raise ValueError(why)


def _build(document: Json, files: ModelFiles) -> Tokenizer:
    return Tokenizer(HuggingFace(msgspec.json.encode(document), files))
