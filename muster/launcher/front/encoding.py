"""Writing JSON that may be too large to build, or to encode, in one go."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec


class GrowingList:
    """A list that is encoded as it grows. That takes a tenth of the memory, and leaves only a copy for the end."""

    def __init__(self) -> None:
        self.encoded = bytearray(b"[]")

    def extend(self, items: Sequence[Any]) -> None:
        if items:
            self.encoded[-1:] = b"," * (len(self.encoded) > 2) + encode(items)[1:]


def _as_raw(value: GrowingList) -> msgspec.Raw:
    return msgspec.Raw(value.encoded)


encode = msgspec.json.Encoder(enc_hook=_as_raw).encode


def in_parts(value: Any) -> Iterator[bytes]:
    """An iterator, as `value` or as one of its fields, stands for a list whose items are made one at a time."""
    if isinstance(value, Iterator):
        yield b"["
        for number, item in enumerate(value):
            yield b"," * bool(number)
            yield encode(item)
        yield b"]"
    elif isinstance(value, dict):
        yield b"{"
        for number, (key, field) in enumerate(value.items()):
            yield b"," * bool(number) + encode(key) + b":"
            yield from in_parts(field)
        yield b"}"
    else:
        yield encode(value)
