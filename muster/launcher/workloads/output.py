"""What a process prints, as lines, of which the last are kept to explain its end."""

import codecs
import re
from collections import deque

from muster.launcher.registry.journal import LINE_CHARS

_KEPT_LINES = 300
_LAST_LINES = 20
# faulthandler writes every thread's stack on a fatal signal, and when a rank's heartbeat is overdue.
_THREAD = re.compile(r"(Current thread|Thread) 0x")
_IN_DUMP = re.compile(
    r"(Current thread|Thread) 0x|  File \".*\", line \d+ in |  [.<]|  Garbage|Extension modules|Timeout \(|$"
)
# torch says this because ranks keep its store from asking DNS. Among a dead rank's last lines, it passes for the cause.
_HARMLESS = "[c10d] The hostname of the client socket cannot be retrieved"


class LastLines:
    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""

    def add(self, data: bytes, without: str = _HARMLESS) -> list[str]:
        """Returns the lines that it finishes, but for those that hold `without`."""
        text = self._unfinished + self._decoder.decode(data)
        *lines, self._unfinished = (line[:LINE_CHARS] for line in text.split("\n"))
        if without in text:
            lines = [line for line in lines if without not in line]
        self._lines.extend(lines)
        return lines

    def finish(self) -> list[str]:
        return self.add(b"\n") if self._unfinished else []

    def last_words(self) -> tuple[tuple[str, ...], str | None]:
        """Its last lines, and apart from them the stack that matters in a dump at their end, which would bury them."""
        lines, dump = list(self._lines), deque[str]()
        while lines and _IN_DUMP.match(lines[-1]):
            dump.appendleft(lines.pop())
        threads = [block for block in "\n".join(dump).strip().split("\n\n") if _THREAD.search(block)]
        if not threads:
            return (*lines, *dump)[-_LAST_LINES:], None
        # The one that took the signal, or else the main thread, which computes and comes last.
        return tuple(lines[-_LAST_LINES:]), next((each for each in threads if each.startswith("Current")), threads[-1])
