"""`[models.images]`: which images a model is given."""

import re

from pydantic import PositiveFloat, PositiveInt, field_validator

from proxy.config.base import Table

_ORIGIN = re.compile(r"\*|https?://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")


class ImageSettings(Table):
    """A bound that is left out has a default on token-level workers, and none on an upstream."""

    enabled: bool | None = None
    """True says that a chat upstream sees, which the proxy cannot find out."""
    max_count: PositiveInt | None = None
    """In one prompt. Older images give way to newer ones."""
    max_mb: PositiveFloat | None = None
    """Of one image's file."""
    origins: tuple[str, ...] | None = None
    """Where the workers may fetch an image from. `*` is any HTTP server that they can reach."""
    placeholder: str | None = None
    """What stands for an image in a prompt, if the chat template does not write that."""

    @field_validator("origins")
    @classmethod
    def _only_origins(cls, given: tuple[str, ...] | None) -> tuple[str, ...] | None:
        origins = given and tuple(each.strip().lower().removesuffix("/") for each in given)
        if origins and not all(map(_ORIGIN.fullmatch, origins)):
            raise ValueError('each is "*" or like "https://cdn.example.com", with no path')
        return origins
