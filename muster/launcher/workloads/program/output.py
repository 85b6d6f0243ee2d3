"""The output of a run: as it came in a file for each process, and queued for the terminal."""

import contextlib
import logging
import os
import queue
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from muster.protocol.agents import Stream

log = logging.getLogger(__name__)

_TAIL_BYTES = 8 << 10
_TAIL_LINES = 20
_BACKLOG_PIECES = 16

Piece = tuple[int, Stream, bytes]


class RunOutput:
    """The controller writes here and never waits. Another thread takes from `unshown`, where None ends a start.

    A function there prints a line of muster's own, in its turn. Nothing is put there unless it `is_shown`.
    """

    def __init__(self, folder: Path, unit: str, *, is_shown: bool = True) -> None:
        self.folder, self.unit, self._is_shown = folder, unit, is_shown
        self.unshown: queue.SimpleQueue[Piece | Callable[[], object] | None] = queue.SimpleQueue()
        self.hurried = False  # the run is being stopped, so it does not wait for the terminal
        self._tails: dict[int, bytes] = defaultdict(bytes)
        self._unwritable: set[int] = set()

    @property
    def backlogged(self) -> bool:
        return not self.hurried and self.unshown.qsize() > _BACKLOG_PIECES

    def path(self, number: int) -> Path:
        return self.folder / f"{self.unit}-{number}.log"

    def begin(self, numbers: list[int], *, is_adopted: bool = False) -> None:
        """Before each start. The files go on, and the last lines begin anew unless the start is under way."""
        self._tails.clear()
        with contextlib.suppress(OSError):  # `_keep` will tell
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the controller may be new to this node
        for number in numbers:
            self._keep(number, b"")
            if is_adopted:
                with contextlib.suppress(OSError), self.path(number).open("rb") as file:
                    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                    self._tails[number] = file.read(_TAIL_BYTES)

    def write(self, number: int, stream: Stream, data: bytes) -> None:
        self._keep(number, data)
        self._tails[number] = (self._tails[number] + data)[-_TAIL_BYTES:]
        if self._is_shown and self.unshown.qsize() < 64 * _BACKLOG_PIECES:
            self.unshown.put((number, stream, data))

    def end(self) -> None:
        if self._is_shown:
            self.unshown.put(None)

    def last_lines(self, number: int) -> list[str]:
        lines = [line for line in self._tails[number].decode(errors="replace").splitlines() if line.strip()]
        return [line if len(line) <= 500 else f"...{line[-500:]}" for line in lines[-_TAIL_LINES:]]

    def _keep(self, number: int, data: bytes) -> None:
        if number in self._unwritable:
            return
        try:
            with self.path(number).open("ab") as file:  # not kept open: there may be more ranks than descriptors
                file.write(data)
        except OSError as error:
            self._unwritable.add(number)
            log.warning("%s is incomplete from here on: %s", self.path(number), error.strerror)
