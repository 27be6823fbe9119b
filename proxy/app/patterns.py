"""Aliases with a `*`, for clients whose model names change with every release."""

import re
from collections.abc import Sequence
from fnmatch import translate

from proxy.app.served import ServedModel

_MAX_NAME = 256


class Patterns:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        """Of several patterns that match a name, the one that spells out most of it holds."""
        pairs = [(alias, model) for model in models for alias in model.settings.patterns]
        pairs.sort(key=lambda pair: -len(pair[0].replace("*", "")))
        self._models = [(_compiled(alias), model) for alias, model in pairs]

    def find(self, name: str) -> ServedModel | None:
        if len(name) > _MAX_NAME:
            return None
        return next((model for pattern, model in self._models if pattern.match(name)), None)


def _compiled(alias: str) -> re.Pattern[str]:
    """Only `*` is special: real names have brackets, as in `sonnet[1m]`."""
    return re.compile(translate(re.sub(r"[\[?]", r"[\g<0>]", alias)))
