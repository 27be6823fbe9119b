"""Which files a configuration was made from, and whether they have changed since.

A file's version comes from its content, so a mounted volume that is swapped whole changes only the
files that differ.
"""

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias

Versions: TypeAlias = dict[str, Hashable]
"""By each file's path."""

_LARGEST_READ = 256 * 1024
_IN_FOLDER = (".json", ".jinja", ".model")
"""What counts of a model's folder. Its weights do not."""
_NOTED: ContextVar[Versions | None] = ContextVar("noted", default=None)


@contextmanager
def noting(files: Versions) -> Iterator[Versions]:
    """Fill `files` with what is named or read during the block, missing files included."""
    token = _NOTED.set(files)
    try:
        yield files
    finally:
        _NOTED.reset(token)


def note(path: Path) -> None:
    """Call it before reading, so that a change in between is found later."""
    if (files := _NOTED.get()) is not None:
        files.setdefault(str(path), _version(path))


def current(files: Versions) -> Versions:
    """The same files as they are now. This blocks."""
    return {name: _version(Path(name)) for name in files}


def _version(path: Path) -> Hashable:
    try:
        if path.is_dir():
            small = (each for each in path.iterdir() if each.suffix in _IN_FOLDER)
            return frozenset((each.name, _version(each)) for each in small if each.is_file())
        if not path.is_file():  # Reading a pipe would empty it.
            return None
        if (found := path.stat()).st_size > _LARGEST_READ:
            return found.st_size, found.st_mtime_ns
        return hashlib.sha256(path.read_bytes()).digest()
    except (OSError, ValueError):
        return None
