"""Where things are in a block, so that a rank can put its share together from the blocks of any tp and pp.

A block holds its layers in order; for each the declared arrays; and for each of those its heads.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from muster.protocol.blocks import Share
from muster.topology.caches import Kept, Kind


class Span(NamedTuple):
    source: int
    target: int
    size: int


class Layout:
    """Of one kind of cache, for one rank."""

    def __init__(self, kind: Kind, declared: Sequence[tuple[Kept, ...]], held: range) -> None:
        """`declared` is that of the whole model, and `held` are the rank's layers."""
        by_layer = [[each for each in layer if each.kind == kind] for layer in declared]
        self._head_bytes = [[each.head_bytes for each in layer] for layer in by_layer if layer]
        first, stop = (sum(map(bool, by_layer[:edge])) for edge in (held.start, held.stop))
        heads = next((layer[0].heads for layer in by_layer if layer), range(0))
        assert all(each.heads == heads for layer in by_layer for each in layer)
        self.share = Share((first, stop), (heads.start, heads.stop))
        self.size = len(heads) * sum(map(sum, self._head_bytes[first:stop]))
        self.cover, self.spans = functools.cache(self._cover), functools.cache(self._spans)

    def _cover(self, shares: tuple[Share, ...]) -> list[int] | None:
        """The places of some that hold all of the rank's own between them. The earlier are preferred."""
        lacking, places = set(_cells(self.share)), []
        for place, share in enumerate(shares):
            if not lacking.isdisjoint(cells := set(_cells(share))):
                lacking -= cells
                places.append(place)
        return None if lacking else places

    def _spans(self, source: Share) -> list[Span]:
        """What to copy from a block with that share into one with the rank's own."""
        targets, spans = dict(self._starts(self.share)), list[Span]()
        for cell, start in self._starts(source):
            if (target := targets.get(cell)) is not None:
                size = self._head_bytes[cell[0]][cell[1]]
                if spans and ((last := spans[-1]).source + last.size, last.target + last.size) == (start, target):
                    spans[-1] = last._replace(size=last.size + size)
                else:
                    spans.append(Span(start, target, size))
        return spans

    def _starts(self, share: Share) -> Iterator[tuple[tuple[int, int, int], int]]:
        """By layer, array and head."""
        start = 0
        for layer in range(*share.layers):
            for (array, size), head in itertools.product(enumerate(self._head_bytes[layer]), range(*share.heads)):
                yield (layer, array, head), start
                start += size


def _cells(share: Share) -> Iterator[tuple[int, int]]:
    return itertools.product(range(*share.layers), range(*share.heads))
