"""Where the blocks of a list of names are, by runs. Work for each single name would hold up the rank's steps."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from muster.protocol.blocks import Found, Series
from muster.protocol.wire import Endpoint
from muster.workers.cache.copies import Tier


class Located(NamedTuple):
    """Consecutive names whose blocks have the same shares, on the same nodes."""

    names: list[bytes]
    series: list[tuple[Endpoint | None, Series]]  # None is the rank's own node

    @property
    def tier(self) -> Tier:
        if not self.series:
            return Tier.NONE
        return Tier.REMOTE if any(node for node, _ in self.series) else Tier.HOST

    def cut(self, part: slice) -> "Located":
        series = [(node, each._replace(offsets=each.offsets[part])) for node, each in self.series]
        return Located(self.names[part], series)


def names_of(located: list[Located]) -> list[bytes]:
    return list(itertools.chain.from_iterable(each.names for each in located))


def tiers_of(located: list[Located]) -> bytes:
    """A `Tier` for each name."""
    return b"".join(bytes([each.tier]) * len(each.names) for each in located)


def leading(located: list[Located]) -> list[Located]:
    """Up to the first that is nowhere."""
    return list(itertools.takewhile(lambda each: each.series, located))


def split(located: list[Located], lengths: Iterable[int]) -> Iterator[list[Located]]:
    """Into pieces of so many names, until none is left."""
    left = deque(located)
    for length in lengths:
        piece = []
        while left and length:
            if len((each := left.popleft()).names) > length:
                left.appendleft(each.cut(slice(length, None)))
            piece.append(each.cut(slice(length)))
            length -= len(piece[-1].names)
        if not piece:
            return
        yield piece


def adding(located: list[Located], node: Endpoint | None, answer: list[Found]) -> list[Located]:
    """With what a node has said of their names. Runs are cut where its own end."""
    result = []
    for found, piece in zip(answer, split(located, (found.length for found in answer)), strict=True):
        theirs = Located(names_of(piece), [(node, each) for each in found.series])
        for own, (more,) in zip(piece, split([theirs], (len(each.names) for each in piece)), strict=True):
            result.append(Located(own.names, own.series + more.series))
    return result
