"""A rank's way to the host tiers. It reads and writes its own node's, and fetches into that from the others'.

Every failure is an OSError. Loads without torch.
"""

import concurrent.futures
import contextlib
import itertools
import logging
import mmap
import os
import socket
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import msgspec

from muster.kernels.sizes import cdiv
from muster.protocol.blocks import (
    Channel,
    Check,
    Commit,
    Enter,
    Find,
    Found,
    Leave,
    Read,
    Reserve,
    Share,
    tier_address,
)
from muster.protocol.wire import Endpoint
from muster.workers.cache.layout import Layout
from muster.workers.cache.located import Located, adding, leading, names_of, split

log = logging.getLogger(__name__)

_OWN_S, _PEER_S = 10, 3  # for an answer
_SHUN_S = 30  # after a peer has failed, so that no other request waits for it
_READERS, _READER_BYTES = 8, 1 << 20  # one thread copies at a fraction of what a GPU's link carries
_MOST_PARTS = 1000  # of one read; the kernel takes 1,024
_SKIPPED = memoryview(bytearray(2 * mmap.PAGESIZE))  # takes the padding and the header between two blocks


class Peer:
    """Another node's tier. Another transport, such as RDMA, would take the place of `read`."""

    def __init__(self, endpoint: Endpoint, closers: contextlib.ExitStack) -> None:
        address = urlsplit(endpoint.url)
        connected = closers.enter_context(socket.create_connection((address.hostname, address.port or 0), _PEER_S))
        self._channel = Channel(connected, _PEER_S)
        self._channel.greet(endpoint.key, serves=False)

    def find(self, names: list[bytes]) -> list[Found]:
        self._channel.allow(_PEER_S)
        self._channel.send(Find(names))
        return self._channel.receive(list[Found])

    def read(self, offsets: list[int], size: int, patience_s: float) -> Iterator[bytearray]:
        """Yields the bytes of each block. They are sound only if it ends without an error."""
        channel, buffer = self._channel, bytearray(size)
        channel.allow(_PEER_S + patience_s)
        channel.send(Read(offsets, size))
        for _ in offsets:
            channel.fill(buffer)
            yield buffer
        channel.send(Check(offsets))
        if not channel.receive(bool):
            raise FileNotFoundError("it has evicted a block meanwhile")


class Tiers:
    def __init__(self, agent_key: bytes) -> None:
        self._key = agent_key
        self._readers = ThreadPoolExecutor(_READERS, "cache reader")
        self._shunned: dict[Endpoint, float] = {}  # until when
        self._idle: deque[Channel] = deque()  # since a new request waits for a visit, and connecting takes a while
        weakref.finalize(self, _close_all, self._idle)

    @contextlib.contextmanager
    def visit(self, layout: Layout) -> Iterator["Visit"]:
        """For one copy. What it has not committed is given up when it ends, also if the rank dies."""
        try:
            channel, file = _enter(self._idle.pop())
        except (IndexError, OSError):  # the agent has closed that one, or is a new agent
            channel, file = _enter(self._connect())
        with _closed_on_error(channel), contextlib.ExitStack() as closers:
            closers.callback(os.close, file)
            yield Visit(channel, file, layout, closers, self._readers, self._shunned)
            channel.allow(_OWN_S)
            channel.send(Leave())
        self._idle.append(channel)

    def _connect(self) -> Channel:
        with _closed_on_error(channel := Channel(socket.socket(socket.AF_UNIX), _OWN_S)):
            channel.timed().connect(tier_address(self._key))
            channel.greet(self._key, serves=False)
        return channel


def _enter(channel: Channel) -> tuple[Channel, int]:
    with _closed_on_error(channel):
        channel.allow(_OWN_S)
        channel.send(Enter())
        if not (descriptors := socket.recv_fds(channel.timed(), 1, 1)[1]):
            raise ConnectionResetError("the agent has gone")
    os.set_inheritable(descriptors[0], False)
    return channel, descriptors[0]


@contextlib.contextmanager
def _closed_on_error(channel: Channel) -> Iterator[None]:
    with contextlib.ExitStack() as closers:
        closers.enter_context(channel.socket)
        yield
        closers.pop_all()


def _close_all(channels: Iterable[Channel]) -> None:
    for channel in channels:
        channel.socket.close()


class Visit:
    def __init__(
        self,
        channel: Channel,
        file: int,
        layout: Layout,
        closers: contextlib.ExitStack,
        readers: ThreadPoolExecutor,
        shunned: dict[Endpoint, float],
    ) -> None:
        self._channel, self._file, self._layout = channel, file, layout
        self._closers, self._readers, self._shunned = closers, readers, shunned
        self._peers: dict[Endpoint, Peer] = {}

    def locate(self, names: list[bytes], peers: Sequence[Endpoint] = (), *, waits: bool = False) -> list[Located]:
        """Blocks that cover the rank's share, or none. Asks one peer after the other, while any are lacking."""
        known = adding([Located(names, [])], None, self._ask(Find(names, waits), list[Found]))
        for endpoint in peers:
            lacking = [each for each in known if not self._covered(each).series]
            if lacking and time.monotonic() >= self._shunned.get(endpoint, 0):
                with contextlib.suppress(OSError), self._minding(endpoint):
                    self._peers[endpoint] = peer = Peer(endpoint, self._closers)
                    more = adding(lacking, endpoint, peer.find(names_of(lacking)))
                    parts = split(more, (len(each.names) for each in lacking))
                    known = [run for each in known for run in ([each] if self._covered(each).series else next(parts))]
        return list(map(self._covered, known))

    def renew(self, names: list[bytes]) -> None:
        """They then count as the latest used on its own node, the first most so."""
        self._ask(Find(names), msgspec.Raw)

    def fetch(self, located: list[Located], patience_s: float) -> list[Located]:
        """Brings them to its own node, and returns those that are there, from the first on.

        What another rank there is already fetching is waited for, so it crosses the network once.
        """
        wanted: dict[tuple[Endpoint, Share, int], dict[bytes, int]] = defaultdict(dict)
        for names, series in located:
            for node, (share, size, sources) in series:
                if node is not None:
                    wanted[node, share, size].update(zip(names, sources, strict=True))
        for (node, share, size), by_name in wanted.items():
            with self._reserving(names := list(by_name), share, size) as offsets, self._minding(node):
                if lacking := [by_name[names[place]] for place in offsets]:
                    contents = self._peers[node].read(lacking, size, patience_s)
                    for offset, content in zip(offsets.values(), contents, strict=True):
                        self._write(content, offset)
        return leading(self.locate(names_of(located), waits=True)) if wanted else located

    def read(self, located: list[Located], target: memoryview) -> None:
        """Fills in the rank's share of each name, one after the other. They are on its own node."""
        size, count = self._layout.size, len(names_of(located))
        each = cdiv(count, min(_READERS, 1 + count * size // _READER_BYTES))
        reads = [
            self._readers.submit(self._read, piece, target[place * each * size :])
            for place, piece in enumerate(split(located, itertools.repeat(each)))
        ]
        for done in concurrent.futures.wait(reads).done:
            done.result()
        offsets = [offset for run in located for _, series in run.series for offset in series.offsets]
        if not self._ask(Check(offsets), bool):
            raise FileNotFoundError("a block was evicted while it was read")

    def write(self, names: list[bytes], content: Callable[[list[int]], memoryview]) -> None:
        """Those that no other rank writes. `content` gives the rank's share of the names at some places."""
        size = self._layout.size
        with self._reserving(names, self._layout.share, size) as offsets:
            if offsets:
                source = content(list(offsets))
                for place, offset in enumerate(offsets.values()):
                    self._write(source[place * size : (place + 1) * size], offset)

    @contextlib.contextmanager
    def _reserving(self, names: list[bytes], share: Share, size: int) -> Iterator[dict[int, int]]:
        """Gives the offsets to write at, by place. They are committed unless the body raises."""
        reserved = self._ask(Reserve(names, share, size), list[int])
        yield (offsets := {place: offset for place, offset in enumerate(reserved) if offset})
        self._ask(Commit(list(offsets.values())), None)

    @contextlib.contextmanager
    def _minding(self, endpoint: Endpoint) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            self._shunned[endpoint] = time.monotonic() + _SHUN_S
            log.warning("The host cache at %s is not asked for %d s: %s", endpoint.url, _SHUN_S, error)
            raise

    def _covered(self, known: Located) -> Located:
        places = self._layout.cover(tuple(series.share for _, series in known.series))
        return Located(known.names, [known.series[place] for place in places or ()])

    def _read(self, located: list[Located], target: memoryview) -> None:
        """What lies close together takes one call, since each call takes the interpreter lock from the steps again."""
        reads, end = list[tuple[int, list[memoryview]]](), 0
        for start, part in self._parts(located, target):
            if reads and 0 <= start - end <= len(_SKIPPED) and len(parts := reads[-1][1]) < _MOST_PARTS:
                parts += _SKIPPED[: start - end], part
            else:
                reads.append((start, [part]))
            end = start + len(part)
        for start, parts in reads:
            os.preadv(self._file, parts, start)

    def _parts(self, located: list[Located], target: memoryview) -> Iterator[tuple[int, memoryview]]:
        """Offsets in the tier's file, each with the part of `target` that is read from there."""
        layout = self._layout
        for run in located:
            for _, series in run.series:  # in turn, since two may hold the same head
                for (place, offset), span in itertools.product(enumerate(series.offsets), layout.spans(series.share)):
                    yield offset + span.source, target[place * layout.size + span.target :][: span.size]
            target = target[len(run.names) * layout.size :]

    def _write(self, content: bytearray | memoryview, offset: int) -> None:
        if os.pwrite(self._file, content, offset) < len(content):
            raise OSError("the node has no memory for a block")

    def _ask(self, request: Find | Reserve | Commit | Check, answer: Any) -> Any:
        self._channel.allow(_OWN_S)
        self._channel.send(request)
        return self._channel.receive(answer)
