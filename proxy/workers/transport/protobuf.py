"""Protobuf without generated code: short schemas, and a prompt's ids as ready-made bytes."""

import re
from collections.abc import Sequence
from types import SimpleNamespace

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from proxy.prompt.ids import TokenIds


def declare(schema: str) -> SimpleNamespace:
    """Message classes from lines like `Name { repeated uint32 ids = 1; Other other = 2; }`.

    Only numbers and types reach the wire, so a schema may leave out fields and rename messages. An
    enum is an `int32`, and a map is a repeated pair. Whatever is set is sent, zeros included.
    """
    file = FileDescriptorProto(name="declared.proto")
    for name, body in re.findall(r"(\w+) \{(.*?)\}", schema, re.DOTALL):
        message = file.message_type.add(name=name)
        for repeated, kind, label, number in re.findall(r"(repeated )?(\w+) (\w+) = (\d+);", body):
            field = message.field.add(name=label, number=int(number))
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind[0].isupper():
                field.type, field.type_name = field.TYPE_MESSAGE, kind
            else:
                field.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return SimpleNamespace(**message_factory.GetMessages([file], descriptor_pool.DescriptorPool()))


def ids_field(ids: Sequence[int], *numbers: int) -> bytes:
    """`ids` as a packed field, inside the messages that `numbers` lead through.

    Protobuf merges messages that are joined, so this is appended to a serialized request.
    """
    data = TokenIds.of(ids).varints
    for number in reversed(numbers):
        data = _varint(number << 3 | 2) + _varint(len(data)) + data
    return data


def _varint(number: int) -> bytes:
    if number <= 0x7F:
        return number.to_bytes()
    return (number & 0x7F | 0x80).to_bytes() + _varint(number >> 7)
