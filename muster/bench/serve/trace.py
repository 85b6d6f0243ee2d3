"""A trace in Mooncake's form: JSON lines with each request's time, its lengths, and a number for each block of it."""

import gzip
import itertools
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

import msgspec

from muster.errors import ConfigError

BLOCK_TOKENS = 512

_MOST_LINE_CHARS = 1 << 20
_OPENERS: dict[str, Callable[..., IO[Any]]] = {".xz": lzma.open, ".gz": gzip.open}


class Entry(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # ms
    input_length: Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
    hash_ids: list[int]
    session: int | str | None = None  # the requests of one go one after the other


class Trace(NamedTuple):
    name: str
    entries: list[Entry]  # by time
    speed: float
    scale: float

    def scaled(self, tokens: int) -> int:
        return max(1, round(tokens * self.scale))


def read_entries(path: Path, most: int) -> list[Entry]:
    """The first in the file."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rt", encoding="utf-8-sig") as file:
            entries = list(itertools.islice(_entries(path, file), most))
    except (OSError, EOFError, UnicodeDecodeError, lzma.LZMAError, zlib.error) as error:
        raise ConfigError(f"{path} cannot be read as a trace: {error}") from None
    if not entries:
        raise ConfigError(f"{path} has no requests")
    return sorted(entries, key=lambda entry: entry.timestamp)


def _entries(path: Path, file: IO[str]) -> Iterator[Entry]:
    decode = msgspec.json.Decoder(Entry, strict=False).decode
    for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_CHARS), ""), 1):
        if line.isspace():
            continue
        try:
            entry = decode(line)
        except msgspec.DecodeError as error:
            raise ConfigError(f"{path}, line {number}, is no request in Mooncake's form: {error}") from None
        if abs(len(entry.hash_ids) - entry.input_length / BLOCK_TOKENS) >= 1:
            raise ConfigError(
                f"{path}, line {number}, has {len(entry.hash_ids):,} hash_ids for {entry.input_length:,} tokens; "
                f"each must stand for {BLOCK_TOKENS}"
            )
        yield entry
