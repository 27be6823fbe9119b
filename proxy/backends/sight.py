"""What a backend knows beforehand of the attachments that its workers take."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sight:
    blind: str | None = None
    """Why they take no image."""
    only_images: bool = False
    """They take no other kind, and are not trusted with an image that nobody has checked."""
    most: int | None = None
    """How many images they take in one prompt."""
