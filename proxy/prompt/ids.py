"""Token ids in the two forms that workers take, so that no request walks them one by one.

Packing the ids of a long conversation again would add a quarter to the cost of each turn.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from google.protobuf.descriptor_pb2 import SourceCodeInfo

_AT_ONCE = 8192
"""Packing holds the GIL, so it goes in steps of well under a millisecond."""


class TokenIds(Sequence[int]):
    """Immutable, and equal to any sequence of the same ids."""

    __slots__ = ("array", "varints")

    def __init__(self, ids: "array[int]", varints: bytes) -> None:
        self.array = ids
        self.varints = varints
        """The payload of a packed `repeated uint32` protobuf field."""

    @classmethod
    def of(cls, ids: Sequence[int]) -> Self:
        if type(ids) is cls:
            return ids
        if len(ids) > _AT_ONCE:
            return cls.join(cls.of(ids[at : at + _AT_ONCE]) for at in range(0, len(ids), _AT_ONCE))
        # Any message with one packed field will do; protobuf packs it faster than Python can.
        field = SourceCodeInfo.Location(path=ids).SerializeToString()
        start = 2  # past the tag and the length
        while field and field[start - 1] & 0x80:
            start += 1
        return cls(array("I", ids), field[start:])

    @classmethod
    def join(cls, parts: Iterable[Self]) -> Self:
        if len(parts := [*parts]) == 1:
            return parts[0]
        ids, varints = array("I"), []
        for part in parts:
            ids += part.array
            varints.append(part.varints)
        return cls(ids, b"".join(varints))

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[int]:
        return iter(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index].tolist() if isinstance(index, slice) else self.array[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self.array.tolist() == list(other)

    def __repr__(self) -> str:
        return f"TokenIds({self.array.tolist()})"
