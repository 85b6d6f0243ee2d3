"""The index of a node's host tier. The blocks lie in one sparse file in memory, which the ranks read and write.

Each block goes past the file's end, and eviction punches a hole. So an offset is never used twice, and a writer that
comes late spoils nothing. A block gets its header last, and the headers are all that a new agent needs.
"""

import bisect
import errno
import itertools
import mmap
import os
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from typing import BinaryIO, NamedTuple

from muster.protocol.blocks import NAME_BYTES, PENDING_S, Found, Series, Share
from muster.topology.probe import available_memory

_HEADER = struct.Struct(f"<16s{NAME_BYTES}s4HQ")  # the mark, the name, the share and the size
_SPARED_SHARE, _MOST_SPARED_BYTES = 0.25, 16 << 30  # of its limit: the node's memory that it leaves free
_LOOK_S = 1.0


class Block(NamedTuple):
    share: Share
    offset: int
    size: int


Reserved = dict[int, tuple[bytes, Block]]  # one connection's, by offset


class Blocks:
    """Thread-safe. `mark` tells a header from a block's content, so it is secret."""

    def __init__(self, file: BinaryIO, mark: bytes, limit_bytes: int) -> None:
        self.file, self.limit_bytes, self._mark = file, limit_bytes, mark[:16]
        self.used_bytes = 0  # with what is reserved
        self._blocks: OrderedDict[bytes, list[Block]] = OrderedDict()  # the longest unused first
        self._offsets: set[int] = set()
        self._pending: dict[bytes, set[Share]] = {}
        self._changed = threading.Condition()
        self._end: int | None = None
        self._room, self._looked_at = 0, -_LOOK_S

    def recover(self) -> None:
        """Call it first. It takes up what an earlier agent has left, and frees what that had not committed."""
        with self._changed:
            if self._end is not None:
                return
            descriptor, end = self.file.fileno(), 0
            self._end = os.fstat(descriptor).st_size
            while (start := _next_data(descriptor, end)) is not None:
                mark, name, *edges, size = _HEADER.unpack(os.pread(descriptor, _HEADER.size, start))
                if mark == self._mark:
                    share = Share((edges[0], edges[1]), (edges[2], edges[3]))
                    self._add(name, Block(share, start + _HEADER.size, size))
                    self.used_bytes, end = self.used_bytes + _extent(size), start + _extent(size)
                else:
                    self._punch(start, mmap.PAGESIZE)
                    end = start + mmap.PAGESIZE

    def find(self, names: list[bytes], *, waits: bool) -> list[Found]:
        with self._changed:
            if waits:
                self._changed.wait_for(lambda: self._pending.keys().isdisjoint(names), PENDING_S)
            for name in reversed(names):
                if name in self._blocks:
                    self._blocks.move_to_end(name)
            by_name = (self._blocks.get(name, []) for name in names)
            return [_found(list(alike)) for _, alike in itertools.groupby(by_name, _shares)]

    def has(self, offsets: list[int]) -> bool:
        with self._changed:
            return self._offsets.issuperset(offsets)

    def reserve(self, names: list[bytes], share: Share, size: int, reserved: Reserved) -> list[int]:
        with self._changed:
            assert self._end is not None
            offsets, extent, room = [], _extent(size), self._allowed_bytes()
            for name in names:
                shares = {*self._pending.get(name, ()), *_shares(self._blocks.get(name, []))}
                if share in shares or extent > room or not self._evict_down_to(room - extent):
                    offsets.append(0)
                    continue
                offsets.append(offset := self._end + _HEADER.size)
                reserved[offset] = name, Block(share, offset, size)
                self._pending.setdefault(name, set()).add(share)
                self._end, self.used_bytes = self._end + extent, self.used_bytes + extent
            self.file.truncate(self._end)
            return offsets

    def commit(self, written: Collection[int], reserved: Reserved) -> None:
        """Gives up the rest of `reserved`."""
        with self._changed:
            while reserved:
                offset, (name, block) = reserved.popitem()  # so a prefix counts as later used than what follows it
                self._pending[name].remove(block.share)
                if not self._pending[name]:
                    del self._pending[name]
                if offset in written:
                    header = _HEADER.pack(self._mark, name, *block.share.layers, *block.share.heads, block.size)
                    os.pwrite(self.file.fileno(), header, offset - _HEADER.size)
                    self._add(name, block)
                else:
                    self._free(block)
            self._changed.notify_all()

    def shrink(self) -> None:
        """To a limit that was lowered. That takes seconds for a large tier."""
        with self._changed:
            self._evict_down_to(self.limit_bytes)

    def _allowed_bytes(self) -> int:
        """Less than its limit while the node is short of memory, for which the kernel would kill a rank."""
        if (now := time.monotonic()) > self._looked_at + _LOOK_S:
            spared = min(int(_SPARED_SHARE * self.limit_bytes), _MOST_SPARED_BYTES)
            self._room, self._looked_at = self.used_bytes + available_memory() - spared, now
            self._evict_down_to(min(self.limit_bytes, self._room))
        return min(self.limit_bytes, self._room)

    def _evict_down_to(self, most_bytes: int) -> bool:
        while self.used_bytes > most_bytes and self._blocks:
            for block in self._blocks.popitem(last=False)[1]:
                self._offsets.remove(block.offset)
                self._free(block)
        return self.used_bytes <= most_bytes

    def _add(self, name: bytes, block: Block) -> None:
        bisect.insort(self._blocks.setdefault(name, []), block)  # ranks commit in any order
        self._blocks.move_to_end(name)
        self._offsets.add(block.offset)

    def _free(self, block: Block) -> None:
        self._punch(block.offset - _HEADER.size, _extent(block.size))
        self.used_bytes -= _extent(block.size)

    def _punch(self, start: int, size: int) -> None:
        with mmap.mmap(self.file.fileno(), size, offset=start) as mapped:
            mapped.madvise(mmap.MADV_REMOVE)


def _shares(blocks: list[Block]) -> list[Share]:
    return [block.share for block in blocks]


def _found(by_name: list[list[Block]]) -> Found:
    by_share = zip(*by_name, strict=True)
    return Found(len(by_name), [Series(own[0].share, own[0].size, [each.offset for each in own]) for own in by_share])


def _extent(size: int) -> int:
    return -(-(_HEADER.size + size) // mmap.PAGESIZE) * mmap.PAGESIZE


def _next_data(descriptor: int, start: int) -> int | None:
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA)
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return None
