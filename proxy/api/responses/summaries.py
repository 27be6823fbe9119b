"""The `compaction` item, and the fields that ask for one.

The item holds all that is needed to go on from it, so no store has a part. It is encoded, not
encrypted: a client could send the same text as messages.
"""

import base64
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from proxy.api.operation import encode
from proxy.api.summaries import Summary, lost
from proxy.core.edits import Compact, Edits
from proxy.core.items import Item, Text
from proxy.core.request import Json

_PREFIX = "summary.v1."
_NO_THRESHOLD = 2**31
"""The stage lowers it to what the model's context allows."""
_SETTINGS = ("additional_tools", "configuration_update")


class Management(Struct):
    type: str
    compact_threshold: Annotated[int, Meta(ge=1)] | None = None


class Instruction(Struct, frozen=True):
    role: Literal["system", "developer"]
    content: str


class Packed(Struct, omit_defaults=True):
    summary: str
    """Empty if the model wrote none."""
    instructions: tuple[Instruction, ...] = ()
    """Those that nothing else would bring back if the client dropped all before the item."""
    asked: bool = False
    """The client asked for it alone, and chooses the messages that stay before it."""

    def pack(self, summary: str = "") -> str:
        data = encode(msgspec.structs.replace(self, summary=summary))
        return f"{_PREFIX}{zlib.crc32(data):08x}.{base64.b64encode(data).decode()}"


def _unpack(item: Json) -> Packed | None:
    """None if it is another server's, or damaged."""
    if isinstance(text := item.get("encrypted_content"), str) and text.startswith(_PREFIX):
        checksum, _, coded = text.removeprefix(_PREFIX).partition(".")
        with suppress(ValueError, RecursionError, msgspec.DecodeError):
            if zlib.crc32(data := base64.b64decode(coded)) == int(checksum, 16):
                return msgspec.json.decode(data, type=Packed)
    return None


def blank(edits: Edits | None, items: Sequence[Item], restored: Sequence[Item]) -> Packed:
    """The item that a request's compaction will give, without its summary."""
    if not (edits and edits.compact):
        return Packed("")
    asked = edits.compact.trigger is None
    return Packed("", tuple(_instructions(restored if asked else items)), asked)


def read_summary(
    item: Json, before: Sequence[Item], triggered: bool, warnings: list[str]
) -> tuple[list[Text], Summary | None]:
    """The instructions that the item brings back, and its summary. `triggered` says that the
    trigger is still before it, and so all that it replaces."""
    if (packed := _unpack(item)) is None:
        return [], lost("input: a compaction item", warnings)
    present = set(_instructions(before))
    # Other instructions than the packed ones are the client's newer ones.
    missing = packed.instructions if packed.asked or present <= {*packed.instructions} else ()
    restored = [Text(each.role, each.content) for each in missing if each not in present]
    summary = Summary("user", packed.summary, keeps=packed.asked and not triggered)
    return restored, summary if packed.summary else None


def _instructions(items: Iterable[Item]) -> list[Instruction]:
    return [
        Instruction(item.role, item.text)
        for item in items
        if isinstance(item, Text) and (item.role == "system" or item.role == "developer")
    ]


def read_edits(
    asked: Sequence[Management], truncate: bool, triggered: bool, warnings: list[str]
) -> Edits | None:
    compact = None
    for entry in asked:
        if entry.type == "compaction":
            compact = Compact(entry.compact_threshold or _NO_THRESHOLD)
        else:
            warnings.append(f"not supported, and ignored: context_management ({entry.type[:80]})")
    if triggered:
        return Edits(compact=Compact())
    return Edits(compact=compact, truncate=truncate) if compact or truncate else None


def without_replaced(history: list[Json]) -> list[Json]:
    """What need be stored of a history, which would otherwise outgrow its limit however often it
    was compacted."""
    for at in reversed(range(len(history))):
        if history[at].get("type") == "compaction" and (packed := _unpack(history[at])):
            triggered = at > 0 and history[at - 1].get("type") == "compaction_trigger"
            if packed.summary and (triggered or not packed.asked):
                return [*filter(outlasts, history[:at]), *history[at:]]
    return history


def outlasts(item: Json) -> bool:
    """No summary stands for instructions, or for a change of the tools or the settings."""
    return item.get("role") in ("system", "developer") or item.get("type") in _SETTINGS
