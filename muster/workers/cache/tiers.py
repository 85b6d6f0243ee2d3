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
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from muster.protocol.blocks import Block, Channel, Check, Commit, Enter, Find, Leave, Read, Reserve, Share, tier_address
from muster.protocol.wire import Endpoint
from muster.workers.cache.copies import Tier
from muster.workers.cache.layout import Layout

log = logging.getLogger(__name__)

_OWN_S, _PEER_S = 10, 3  # for an answer
_SHUN_S = 30  # after a peer has failed, so that no other request waits for it
_READERS, _READER_BYTES = 8, 1 << 20  # one thread copies at a fraction of what a GPU's link carries
_MOST_PARTS = 1000  # of one read; the kernel takes 1,024
_SKIPPED = memoryview(bytearray(2 * mmap.PAGESIZE))  # takes the padding and the header between two blocks


class Peer:
    """Another node's tier. Another transport, such as RDMA, would take the place of `read`."""

    def __init__(self, endpoint: Endpoint, closers: contextlib.ExitStack) -> None:
        self.endpoint, address = endpoint, urlsplit(endpoint.url)
        connected = closers.enter_context(socket.create_connection((address.hostname, address.port or 0), _PEER_S))
        self._channel = Channel(connected, _PEER_S)
        self._channel.greet(endpoint.key, serves=False)

    def find(self, names: list[bytes]) -> list[list[Block]]:
        self._channel.allow(_PEER_S)
        self._channel.send(Find(names))
        return self._channel.receive(list[list[Block]])

    def read(self, blocks: list[Block], patience_s: float) -> Iterator[bytearray]:
        """Yields the bytes of each, which are of one size. They are sound only if it ends without an error."""
        channel, buffer = self._channel, bytearray(blocks[0].size)
        channel.allow(_PEER_S + patience_s)
        channel.send(Read(blocks))
        for _ in blocks:
            channel.fill(buffer)
            yield buffer
        channel.send(Check([block.offset for block in blocks]))
        if not channel.receive(bool):
            raise FileNotFoundError("it has evicted a block meanwhile")


class Located(NamedTuple):
    """Blocks that cover a rank's share of one name."""

    name: bytes
    blocks: list[tuple[Peer | None, Block]]  # None is the rank's own node

    @property
    def tier(self) -> Tier:
        if not self.blocks:
            return Tier.NONE
        return Tier.REMOTE if any(peer for peer, _ in self.blocks) else Tier.HOST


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

    def locate(self, names: list[bytes], peers: Sequence[Endpoint] = (), *, waits: bool = False) -> list[Located]:
        """Asks one peer after the other, for as long as a name is lacking."""
        known: list[list[tuple[Peer | None, Block]]] = [
            [(None, block) for block in blocks] for blocks in self._ask(Find(names, waits), list[list[Block]])
        ]
        located = list(map(self._covered, names, known))
        for endpoint in peers:
            lacking = [place for place, each in enumerate(located) if not each.blocks]
            if lacking and time.monotonic() >= self._shunned.get(endpoint, 0):
                with contextlib.suppress(OSError), self._minding(endpoint):
                    peer = Peer(endpoint, self._closers)
                    for place, blocks in zip(lacking, peer.find([names[place] for place in lacking]), strict=True):
                        known[place] += [(peer, block) for block in blocks]
                        located[place] = self._covered(names[place], known[place])
        return located

    def renew(self, names: list[bytes]) -> None:
        """They then count as the latest used on its own node, the first most so."""
        self._ask(Find(names), msgspec.Raw)

    def fetch(self, located: list[Located], patience_s: float) -> list[Located]:
        """Brings them to its own node, and returns those that are there, from the first on.

        What another rank there is already fetching is waited for, so it crosses the network once.
        """
        wanted: dict[tuple[Peer, Share], dict[bytes, Block]] = defaultdict(dict)
        for name, blocks in located:
            for peer, block in blocks:
                if peer is not None:
                    wanted[peer, block.share][name] = block
        for (peer, share), by_name in wanted.items():
            names, size = list(by_name), next(iter(by_name.values())).size
            with self._reserving(names, share, size) as offsets, self._minding(peer.endpoint):
                if lacking := [by_name[names[place]] for place in offsets]:
                    for offset, content in zip(offsets.values(), peer.read(lacking, patience_s), strict=True):
                        self._write(content, offset)
        return leading(self.locate([each.name for each in located], waits=True)) if wanted else located

    def read(self, located: list[Located], target: memoryview) -> None:
        """Fills in the rank's share of each, one after the other. They are on its own node."""
        size = self._layout.size
        readers = min(_READERS, 1 + len(located) * size // _READER_BYTES)
        each = -(-len(located) // readers) or 1
        reads = [
            self._readers.submit(self._read, located[first : first + each], target[first * size :])
            for first in range(0, len(located), each)
        ]
        for done in concurrent.futures.wait(reads).done:
            done.result()
        if not self._ask(Check([block.offset for each in located for _, block in each.blocks]), bool):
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

    def _covered(self, name: bytes, known: list[tuple[Peer | None, Block]]) -> Located:
        places = self._layout.cover(tuple(block.share for _, block in known))
        return Located(name, [known[place] for place in places or ()])

    def _read(self, located: list[Located], target: memoryview) -> None:
        """What lies close together takes one call, since each call takes the interpreter lock from the steps again."""
        layout, reads, end = self._layout, list[tuple[int, list[memoryview]]](), 0
        for place, (_, blocks) in enumerate(located):
            for _, block in blocks:  # in turn, since two may hold the same head
                for span in layout.spans(block.share):
                    start, part = block.offset + span.source, target[place * layout.size + span.target :][: span.size]
                    if reads and 0 <= start - end <= len(_SKIPPED) and len(parts := reads[-1][1]) < _MOST_PARTS:
                        parts += _SKIPPED[: start - end], part
                    else:
                        reads.append((start, [part]))
                    end = start + span.size
        for start, parts in reads:
            os.preadv(self._file, parts, start)

    def _write(self, content: bytearray | memoryview, offset: int) -> None:
        if os.pwrite(self._file, content, offset) < len(content):
            raise OSError("the node has no memory for a block")

    def _ask(self, request: Find | Reserve | Commit | Check, answer: Any) -> Any:
        self._channel.allow(_OWN_S)
        self._channel.send(request)
        return self._channel.receive(answer)


def leading(located: list[Located]) -> list[Located]:
    """Up to the first that is nowhere."""
    return list(itertools.takewhile(lambda each: each.blocks, located))
