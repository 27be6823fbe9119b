"""Where images stand in a prompt. Each is one placeholder, which the worker expands.

An image travels through a conversation's texts as a mark. In a user's message the template then
writes it itself, from a content part. Elsewhere few templates take parts, so the placeholder takes
the mark's place after rendering.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from proxy.core.errors import ConfigError
from proxy.core.items import Result, Text
from proxy.core.request import Json
from proxy.model.escape import Escaper, new_mark
from proxy.model.template.probe import ASK, Probe, past_shared, say

_MARK = new_mark()
_IMAGE = {"type": "image"}


@dataclass(frozen=True, slots=True)
class Placeholder:
    text: str
    tokens: tuple[str, ...]
    """The control tokens in it. Since no caller can write those, none can forge an image."""
    native: bool
    """The template writes it."""

    @classmethod
    def configured(cls, text: str, escaper: Escaper) -> "Placeholder":
        if not (tokens := escaper.control.findall(text)):
            raise ConfigError(f"images.placeholder {text!r} holds no special token of the model")
        return cls(text, tuple(tokens), native=False)

    @classmethod
    def learned(cls, probe: Probe, escaper: Escaper) -> "Placeholder | None":
        """What an image adds to a user's message."""

        def atoms(*parts: Json) -> Iterator[str]:
            text = probe.render([say("user", [{"type": "text", "text": ASK}, *parts])])
            for at, piece in enumerate(escaper.control.split(text)):
                yield from [piece] if at % 2 else piece

        shown, bare = [*atoms(_IMAGE)], [*atoms()]
        rest = past_shared(shown, bare)
        text = "".join(rest[: max(len(shown) - len(bare), 0)])
        tokens = escaper.control.findall(text)
        return cls(text, tuple(tokens), native=True) if bare and tokens else None

    def as_parts(self, message: Json) -> Json:
        if not (self.native and message["role"] == "user" and _MARK in message["content"]):
            return message
        parts: list[Json] = []
        for text in message["content"].split(_MARK):
            parts += [{"type": "text", "text": text}, _IMAGE] if text else [_IMAGE]
        return message | {"content": parts[:-1]}

    def restore(self, rendered: str) -> str:
        return rendered.replace(_MARK, self.text)


def marked(item: Text | Result, escaper: Escaper) -> str:
    """Its escaped text, with a mark for each image."""
    cuts = [0, *(media.at for media in item.media), len(item.text)]
    # The newline that joined two texts goes, now that they are apart again.
    return _MARK.join(
        escaper.text(item.text[start:end].removeprefix("\n" if start else ""))
        for start, end in pairwise(cuts)
    )
