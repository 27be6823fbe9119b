"""Protobuf bytes written by hand, for the one field that is too long to fill an id at a time."""

from collections.abc import Sequence


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def ids_field(ids: Sequence[int], *numbers: int) -> bytes:
    """`ids` as a packed field, inside the messages that `numbers` lead through.

    Protobuf merges messages that are joined, so this is appended to a serialized request.
    """
    data = b"".join(map(varint, ids))
    for number in reversed(numbers):
        data = varint(number << 3 | 2) + varint(len(data)) + data
    return data
