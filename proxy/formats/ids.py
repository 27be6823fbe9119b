"""Call ids. Most families have none on the wire; two have rules that their templates rely on."""

import hashlib
import re
import secrets
import string
from typing import Literal, TypeAlias

IdRule: TypeAlias = Literal["openai", "mistral", "kimi"]

_MISTRAL = re.compile(r"[A-Za-z0-9]{9}")
_ALPHABET = string.ascii_letters + string.digits


def new_id(rule: IdRule, name: str, index: int, written: str = "") -> str:
    """The id of a call in a reply. `index` counts calls over the whole conversation."""
    if rule == "openai":
        return written or "call_" + secrets.token_hex(12)
    return history_id(rule, name, index, written or secrets.token_hex(12))


def history_id(rule: IdRule, name: str, index: int, given: str) -> str:
    """The id that the model is shown for an earlier call. It is the same on every request."""
    if rule == "kimi":
        return f"functions.{name}:{index}"
    if rule == "mistral" and not _MISTRAL.fullmatch(given):
        digest = hashlib.sha256(given.encode(errors="replace")).digest()
        return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in digest[:9])
    return given
