"""A queue in which callers' keys take turns by weight.

Each key has a bill: the tokens that were computed for it, divided by its weight. The key with the lowest bill goes
next. A key that has been idle gets no credit for that time.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Generic, Protocol, TypeVar

ADVANCE_TOKENS = 128  # of a reply, billed before they are made, or one key would get all the places that free at once

_ARRIVAL = attrgetter("arrival")


class Queued(Protocol):
    key: str
    weight: float
    arrival: tuple[int, int]  # its priority and its number, which order it among its own key's
    billed: int  # tokens


T = TypeVar("T", bound=Queued)


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._lines: dict[str, list[T]] = {}  # by key; none is empty
        self._bills: dict[str, float] = defaultdict(float)
        self._floor = 0.0  # the highest bill that a key had when its turn came
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(self._lines.values())

    def lines(self) -> list[Sequence[T]]:
        """One for each key that waits, in the order of their turns."""
        return [self._lines[key] for key in sorted(self._lines, key=self._bills.__getitem__)]

    def first(self) -> T:
        return self._lines[min(self._lines, key=self._bills.__getitem__)][0]

    def bill_of(self, item: T) -> float:
        """Of its key."""
        return self._bills[item.key]

    def add(self, item: T) -> None:
        if item.key not in self._lines:
            self._lines[item.key], self._bills[item.key] = [], max(self._bills[item.key], self._floor)
        bisect.insort(self._lines[item.key], item, key=_ARRIVAL)
        self._count += 1

    def remove(self, item: T) -> bool:
        """False if it does not wait."""
        line = self._lines.get(item.key, [])
        place = bisect.bisect_left(line, item.arrival, key=_ARRIVAL)
        if place == len(line) or line[place] is not item:
            return False
        del line[place]
        if not line:
            del self._lines[item.key]
        self._count -= 1
        return True

    def start(self, item: T, tokens: int) -> None:
        """Takes it out for its turn, which is expected to cost that many."""
        self.remove(item)
        self._floor, item.billed = max(self._floor, self._bills[item.key]), 0
        self.bill(item, tokens)

    def bill(self, item: T, tokens: int) -> None:
        """For its whole turn, in place of what that was billed at before."""
        self._bills[item.key] += (tokens - item.billed) / item.weight
        item.billed = tokens
