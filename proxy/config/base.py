"""What every table of the configuration shares."""

from contextvars import ContextVar
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from proxy.config.files import note

BASE_DIR: ContextVar[Path] = ContextVar("base_dir", default=Path())
"""The folder of the file being loaded."""


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, allow_inf_nan=False
    )


def resolve(path: Path) -> Path:
    """Make a path absolute, starting at the configuration file."""
    return (BASE_DIR.get() / path.expanduser()).absolute()


def _existing(path: Path) -> Path:
    note(path)
    if not path.is_file():
        raise ValueError(f"there is no file at {path}")
    return path


LocalPath = Annotated[Path, AfterValidator(resolve)]
LocalFile = Annotated[LocalPath, AfterValidator(_existing)]
