"""Reading configuration files as people save them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from proxy.config.files import note
from proxy.core.errors import ConfigError

_VARIABLE = re.compile(r"\$(\$)?\{([A-Za-z_]\w*)(?::-([^}]*))?\}")
EXPANDED: set[str] = set()
"""The variables that a configuration of this process has asked for."""


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, without a byte order mark and with plain line ends."""
    note(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def expand(value: Any, prepare: Callable[[str], str] = str) -> Any:
    """Replace `${VAR}` and `${VAR:-default}` in every string. `$${VAR}` stays as `${VAR}`."""
    if isinstance(value, list):
        return [expand(member, prepare) for member in value]
    if isinstance(value, dict):
        return {key: expand(member, prepare) for key, member in value.items()}
    return _VARIABLE.sub(_substitute, prepare(value)) if isinstance(value, str) else value


def _substitute(match: re.Match[str]) -> str:
    escaped, name, default = match.groups()
    if escaped:
        return match[0][1:]
    EXPANDED.add(name)
    value = os.environ.get(name)
    if default is not None:
        return value or default
    if value is None:
        raise ConfigError(f"${{{name}}} is used, but the environment variable {name} is not set")
    return value
