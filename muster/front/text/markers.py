"""Finding fixed strings in text that arrives in pieces."""

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache, cached_property
from operator import itemgetter


class Markers:
    """A set of strings to look out for. Where several begin at one place, the longest counts."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = sorted(set(markers))
        self._longest = max(map(len, self._markers), default=0)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, reversed(self._markers))) or "(?!)")  # each before its own prefixes

    def first(self, text: str) -> tuple[int, str] | None:
        """The first marker and its place. It is for a short text and a client's markers, and compiles nothing."""
        found = [(text.index(marker), marker) for marker in reversed(self._markers) if marker in text]
        return min(found, key=itemgetter(0), default=None)

    def undecided(self, text: str, start: int = 0) -> int:
        """Where the tail begins that more text could still make into a marker; len(text) if there is none."""
        markers = self._markers
        for at in range(max(start, len(text) - self._longest + 1), len(text)):
            after = bisect_right(markers, tail := text[at:])
            if after < len(markers) and markers[after].startswith(tail):
                return at
        return len(text)

    def next(self, text: str, start: int, final: bool) -> tuple[int, str]:
        """The first marker and its place, or "" and how far the text is surely free of markers.

        The answer does not depend on how the text was cut. `final` says that no more will come.
        """
        match = self._pattern.search(text, start)
        if match and (final or match.start() + self._longest <= len(text)):
            return match.start(), match[0]
        settled = len(text) if final else self.undecided(text, start)
        return (match.start(), match[0]) if match and match.start() < settled else (settled, "")


@cache
def markers_of(*markers: str) -> Markers:
    """For those of muster's own, which are few."""
    return Markers(markers)
