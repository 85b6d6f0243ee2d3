"""What has happened in a deployment: its events, its faults and what its ranks printed."""

import bisect
import heapq
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Literal

from muster.protocol.records import LogLine
from muster.protocol.status import Event, Fault
from muster.system.clock import Clock
from muster.system.masking import Masker
from muster.system.printable import printable

log = logging.getLogger("muster")

LINE_CHARS = 4000
KEPT_LINES = 20_000

Level = Literal["info", "warning", "error"]


class Journal:
    """Keeps the recent past, in bounded memory and without secrets."""

    def __init__(self, *, aloud: bool = True, next_line: int = 1, clock: Clock = time) -> None:
        """If it is `aloud`, it also logs its events."""
        self.events: deque[Event] = deque(maxlen=50)
        self.faults: deque[Fault] = deque(maxlen=10)
        self.lines: deque[LogLine] = deque(maxlen=KEPT_LINES)
        self.requests: deque[LogLine] = deque(maxlen=KEPT_LINES)
        self.activity = "starting"  # what the deployment is doing apart from its ranks
        self.on_lines: Callable[[list[LogLine]], None] = lambda lines: None
        self.on_activity: Callable[[str], None] = lambda activity: None
        self._aloud, self._numbers, self._clock = aloud, itertools.count(next_line), clock
        self.mask = Masker().log

    def note(self, message: str, level: Level = "info", *, aloud: bool = True) -> None:
        """It is not to be `aloud` if the launcher's user is told in another way."""
        message = printable(self.mask(message))
        self.events.append(Event(time=self._clock.time(), level=level, message=message.partition("\n")[0]))
        self.printed(None, message.split("\n"))
        if aloud and self._aloud:
            log.log(logging.getLevelNamesMapping()[level.upper()], "%s", message)

    def announce(self, activity: str) -> None:
        self.activity = activity
        self.printed(None, [activity])
        self.on_activity(activity)

    def printed(self, rank: int | None, texts: Iterable[str]) -> None:
        now = self._clock.time()
        if lines := [LogLine(next(self._numbers), now, rank, self.mask(text)[:LINE_CHARS]) for text in texts]:
            self.lines.extend(lines)
            self.on_lines(lines)

    def served(self, texts: Iterable[str]) -> None:
        """Takes lines of the request log."""
        now = self._clock.time()
        if lines := [LogLine(next(self._numbers), now, None, text, request=True) for text in texts]:
            self.requests.extend(lines)
            self.on_lines(lines)

    def restore(self, lines: Iterable[LogLine]) -> None:
        for line in lines:
            (self.requests if line.request else self.lines).append(line)

    def lines_after(self, number: int, limit: int) -> list[LogLine]:
        key, kinds = attrgetter("number"), (list(self.lines), list(self.requests))
        newer = (lines[bisect.bisect_right(lines, number, key=key) :] for lines in kinds)
        return list(itertools.islice(heapq.merge(*newer, key=key), limit))


def level_of(number: int) -> Level:
    """`number` is one of `logging`'s."""
    return "error" if number >= logging.ERROR else "warning" if number >= logging.WARNING else "info"
