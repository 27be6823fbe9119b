"""The images that go with a prompt's ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from proxy.core.request import Prompt
from proxy.model.model import Model
from proxy.model.template.images import Placeholder
from proxy.prompt.ids import TokenIds

_BREAK = "\u200b"


def has_places(model: Model, placeholder: Placeholder, prompt: Prompt) -> bool:
    """Whether there is one for each image. A template may drop one, and a model may write one."""
    ids = TokenIds.of(prompt.ids).array
    return all(
        ids.count(model.controls[token]) == count * len(prompt.images)
        for token, count in Counter(placeholder.tokens).items()
    )


@dataclass(frozen=True, slots=True)
class Speller:
    """Writes a prompt for a worker that reads one with images as text.

    It would take a control token that a caller has spelled out for the real one, so an invisible
    space goes into each of those.
    """

    model: Model
    placeholder: Placeholder

    def text(self, ids: Sequence[int], marker: str) -> str:
        """With the worker's own `marker` for each image."""
        text = self.model.tokenizer.decode(self.ids(ids, marker))
        return text.replace(self.placeholder.text.strip(), marker)

    def ids(self, ids: Sequence[int], marker: str) -> list[int]:
        """`marker` is plain text that the worker would take for an image."""
        controls, tokenizer = frozenset(self.model.controls.values()), self.model.tokenizer
        safe: list[int] = []
        for are_controls, group in groupby(ids, controls.__contains__):
            run = [*group]
            spelled = "" if are_controls else tokenizer.decode(run)
            text = self.model.escaper.control.sub(lambda found: _broken(found[0]), spelled)
            text = text.replace(marker, _broken(marker))
            safe += run if text == spelled else tokenizer.vocabulary.spell(text, not safe)
        return safe


def _broken(token: str) -> str:
    return token[:1] + _BREAK + token[1:]
