"""The images that go with a prompt's ids."""

from collections import Counter
from collections.abc import Sequence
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


def as_text(model: Model, placeholder: Placeholder, ids: Sequence[int], marker: str) -> str:
    """For a worker that takes images only beside text, with its own `marker` for each.

    It would read a control token that a caller has spelled out as the real one, so an invisible
    space goes into each of those.
    """
    controls, pieces = frozenset(model.controls.values()), []
    for are_controls, run in groupby(ids, controls.__contains__):
        text = model.tokenizer.decode(run)
        if not are_controls:
            text = model.escaper.control.sub(lambda found: _broken(found[0]), text)
        pieces.append(text)
    text = "".join(pieces).replace(marker, _broken(marker))
    return text.replace(placeholder.text.strip(), marker)


def _broken(token: str) -> str:
    return token[:1] + _BREAK + token[1:]
