"""Writes a heavy request's JSON for a worker without holding up the event loop.

A text of 30 MB with one emoji is 120 MB in Python, and one call that encodes it takes a third of a
second. So long texts are written in pieces first.
"""

from msgspec import Raw
from msgspec.json import encode

from proxy.core.aside import HEAVY, aside

_PIECE = 2**18


async def encoded(value: object) -> bytes:
    return await aside(lambda: encode(_prepared(value))) if HEAVY.get() else encode(value)


def _prepared(value: object) -> object:
    if isinstance(value, str) and len(value) > _PIECE:
        pieces = [encode(value[at : at + _PIECE])[1:-1] for at in range(0, len(value), _PIECE)]
        return Raw(b"".join([b'"', *pieces, b'"']))
    if isinstance(value, dict):
        return {key: _prepared(member) for key, member in value.items()}
    if isinstance(value, list):
        return [_prepared(member) for member in value]
    return value
