"""Writing JSON that may be too large to build, or to encode, in one go."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

PART_BYTES = 1 << 20


class TooLarge(Exception):
    """`encode` has met a GrowingList that is to be written `in_parts`."""


class GrowingList:
    """A list that is encoded as it grows. That takes a tenth of the memory, and leaves no work for the end."""

    def __init__(self) -> None:
        self.encoded = bytearray(b"[]")

    def extend(self, items: Sequence[Any]) -> None:
        if items:
            comma = b"," if len(self.encoded) > 2 else b""
            self.encoded[-1:] = comma + encode(items)[1:]


def _as_raw(value: GrowingList) -> msgspec.Raw:
    if len(value.encoded) > PART_BYTES:
        raise TooLarge
    return msgspec.Raw(value.encoded)


encode = msgspec.json.Encoder(enc_hook=_as_raw).encode


def in_parts(value: Any) -> Iterator[bytes]:
    """An iterator, as `value` or as one of its fields, stands for a list whose items are made one at a time."""
    if isinstance(value, Iterator):
        yield b"["
        for number, item in enumerate(value):
            if number:
                yield b","
            yield from in_parts(item)
        yield b"]"
    elif isinstance(value, dict):
        yield b"{"
        for number, (key, field) in enumerate(value.items()):
            yield (b"," if number else b"") + encode(key) + b":"
            yield from in_parts(field)
        yield b"}"
    elif isinstance(value, GrowingList):
        for start in range(0, len(value.encoded), PART_BYTES):
            yield bytes(value.encoded[start : start + PART_BYTES])
    else:
        yield encode(value)
