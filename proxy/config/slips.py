"""Slips that make a valid configuration, and would leave the proxy more open than was meant.

Each check refuses only what can hardly have been meant, and says how to have it if it was.
"""

import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from pydantic import BaseModel

from proxy.config.settings import Settings
from proxy.config.text import EXPANDED
from proxy.core.errors import ConfigError

# A whole key in the syntax of a shell, Kubernetes, Windows, an editor or a template.
_BRACKETED = re.compile(
    r"(?:\$?\{\{|\$[{(]|\{\$|\$env:)\s*(?:env[:.])?([a-z_.][\w.-]*)(?::?[-=][^}]*)?\s*[})]*",
    re.IGNORECASE | re.ASCII,
)
_BARE = re.compile(r"(?:\w+[-_ ])?[$%{]([A-Za-z_]\w*)[%}]?", re.ASCII)
_LIKE_A_NAME = re.compile(r"[A-Z]+\d?|[A-Z\d]*_[A-Z\d_]+|(?i:[a-z_]*(key|token|secret)s?)")
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT\w*)|PORT_\d+_\w+)=.*|\w+=(tcp|udp|sctp)://.*")


def check_key(key: str, place: str) -> None:
    """Refuse a key that is only the name of a variable, which anyone could guess."""
    if found := _BRACKETED.fullmatch(key):
        name = re.sub(r"\W", "_", found[1]).strip("_")
    elif (found := _BARE.fullmatch(key)) and (
        found[1] in os.environ or _LIKE_A_NAME.fullmatch(found[1])
    ):
        name = found[1]
    else:
        return
    raise ConfigError(
        f"{place}: a key is the name of a variable, and that very text would let anyone in; "
        f'in the TOML file write api_keys = ["${{{name}}}"], which takes the value of {name} '
        "whatever it is"
    )


def check_variables(settings: Settings) -> None:
    """Refuse a variable that nearly names a key, and so has no effect."""
    names = {name.upper(): name for name in os.environ if name.upper().startswith("PROXY_")}
    keys = {_letters(name): (name, value) for name, value in _keys(settings)} if names else {}
    server = settings.server
    if keys and not (server.api_keys or server.api_key_files or settings.callers):
        for key in "APIKEYS", "APIKEYFILES":  # Without the table, the singular is a client's own.
            keys[key] = keys[f"SERVER{key}"]
    for upper, name in sorted(names.items()):
        table = upper.removeprefix("PROXY_").partition("__")[0].lower()
        given = os.environ[name]
        if table in Settings.model_fields or name in EXPANDED or not given:
            continue
        if _SERVICE_LINK.fullmatch(f"{upper}={given}"):
            continue
        letters = _letters(upper)
        nearest = get_close_matches(letters, keys, 1, 0.92 if len(letters) > 10 else 1)
        for meant, value in map(keys.__getitem__, nearest):
            # A script may have passed it on, in a flag or in the right variable.
            if meant not in names and str(value).lower() != given.lower():
                raise ConfigError(f"{name} has no effect; did you mean {meant}? If not, unset it")


def _letters(name: str) -> str:
    return re.sub(r"[^A-Z\d]", "", name.removeprefix("PROXY_"))


def _keys(table: object, start: str = "PROXY_") -> Iterator[tuple[str, object]]:
    """The variable of each key inside a table, with the key's value."""
    for key, value in dict(table).items() if isinstance(table, BaseModel | Mapping) else ():
        name = start + str(key).upper()
        if start != "PROXY_":
            yield name, value
        yield from _keys(value, f"{name}__")
