"""Which replicas were lately sent which prefixes. It is a guess at their caches, and a wrong one only costs time."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from muster.configs.engine import PAGE_TOKENS
from muster.protocol.fronts import Start

_GROWTH = 16  # a block is this part of all before it, so a prompt of 128k tokens has about 100
_MOST_BLOCKS = 1 << 17


def block_ends() -> Iterator[int]:
    end = 0
    while True:
        end += max(1, end // (_GROWTH * PAGE_TOKENS)) * PAGE_TOKENS
        yield end


def block_keys(prompt: Sequence[int], salt: bytes = b"") -> list[int]:
    """Names each whole block by its tokens and all before them. Python hashes numbers alike in every process."""
    keys, key, start = [], int.from_bytes(salt), 0
    for end in takewhile(len(prompt).__ge__, block_ends()):
        key, start = hash((key, tuple(prompt[start:end]))), end
        keys.append(key)
    return keys


class Prefixes:
    def __init__(self, most: int = _MOST_BLOCKS) -> None:
        self._most = most
        self._holders: OrderedDict[int, tuple[Start, ...]] = OrderedDict()  # by key; the longest unused first

    def __len__(self) -> int:
        return len(self._holders)

    def add(self, start: Start, keys: Sequence[int], live: Collection[Start]) -> None:
        """A prefix is forgotten from its end, as in a replica's cache."""
        for key in reversed(keys):
            holders = self._holders.pop(key, ())
            self._holders[key] = holders if start in holders else (*filter(live.__contains__, holders), start)
        while len(self._holders) > self._most:
            self._holders.popitem(last=False)

    def held(self, keys: Sequence[int]) -> dict[Start, int]:
        """How many of these blocks each replica has, if any."""
        held: dict[Start, int] = {}
        for count, holders in enumerate(takewhile(bool, map(self._holders.get, keys)), 1):
            held.update(dict.fromkeys(holders or (), count))
        return held
