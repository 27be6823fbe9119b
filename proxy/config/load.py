"""From a file and the environment to `Settings`, or to one message that says what is wrong.

A message never repeats a value, since values may be secrets.
"""

import os
import re
import tomllib
import unicodedata
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_settings import SettingsError

from proxy.config.base import BASE_DIR
from proxy.config.hints import hint
from proxy.config.profile import with_profile
from proxy.config.settings import Settings
from proxy.config.slips import check_key
from proxy.config.text import EXPANDED, expand, read_text
from proxy.core.errors import ConfigError


def read_file(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message = f"{path} is not valid TOML: {error}"
    # Pasted text brings curly quotes and spaces that look like plain ones.
    if place := re.search(r"line (\d+), column (\d+)\)$", message):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            message += f"; the character there is a {unicodedata.name(found, 'control code')}"
    raise ConfigError(message)


def validate(values: dict[str, Any], folder: Path) -> Settings:
    """Check `values`, with the environment on top. Relative paths start at `folder`."""
    for key in values:
        if key.startswith("_"):  # pydantic-settings would take it as an option of its own.
            raise ConfigError(f"{key}: unknown key")
    for name in _variables(()):
        table, nested, _ = name.lower().removeprefix("proxy_").partition("__")
        if nested and table not in Settings.model_fields:
            # Other programs have PROXY_ variables too, so only a near miss is taken for ours.
            for nearest in get_close_matches(table, Settings.model_fields, 1, 0.8):
                raise ConfigError(f"{name}: unknown table; did you mean {nearest.upper()}?")
    token = BASE_DIR.set(folder.absolute())
    try:
        settings = Settings(**expand(values))
    except ValidationError as error:
        raise ConfigError(describe(error, Settings)) from None
    except SettingsError as error:
        names = ", ".join(_variables(re.findall(r'field "(\w+)"', str(error))[:1]))
        raise ConfigError(f'{names}: a list or a table is written as JSON, as in ["a"]') from None
    finally:
        BASE_DIR.reset(token)
    _check_keys(settings, values)
    return with_profile(settings)


def describe(error: ValidationError, table: type[BaseModel], prefix: str = "") -> str:
    """One line for each fault, starting with its key."""
    lines = []
    for fault in error.errors():
        place = fault["loc"]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place)
        message = fault["msg"].removeprefix("Value error, ")
        match fault["type"]:
            case "extra_forbidden":
                message = "unknown key" + hint(table, place)
            case "missing":
                message = "this key is required"
            case "tuple_type" | "list_type":
                message = "should be a list, written [...], or [[...]] for a list of tables"
            case "model_type" | "dict_type":
                message = "should be a table"
            case "too_short" if fault["input"]:
                continue  # Only because its members failed, which is reported too.
            case "too_short":
                message = "should not be empty"
        if table is Settings and place and (names := _variables(place)):
            message += f" (see the variable {', '.join(names)})"
        lines.append(": ".join(filter(None, [(prefix + key).lstrip("."), message])))
    return "\n".join(lines)


def _variables(place: Sequence[str | int]) -> list[str]:
    """The environment variables that set the key at `place`, or keys inside it."""
    start = "PROXY_" + "".join(f"{part}__" for part in place).upper()
    return sorted(name for name in os.environ if f"{name.upper()}__".startswith(start))


def _check_keys(settings: Settings, values: dict[str, Any]) -> None:
    """A key is taken as it is if it was escaped, or is the value of a `${VAR}`."""
    tables = {f"callers[{index}]": each.api_keys for index, each in enumerate(settings.callers)}
    given = {os.environ.get(name) for name in EXPANDED}
    for place, keys in ("server", settings.server.api_keys), *tables.items():
        for key in (secret.get_secret_value() for secret in keys):
            if key not in given and not (key.startswith("${") and f"${key}" in repr(values)):
                check_key(key.strip(), f"{place}.api_keys")
